package ibsrp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

// ConflictError says that the port already has a session with the same IDs to another destination.
type ConflictError struct{ Session Session }

func (e *ConflictError) Error() string {
	s := e.Session
	return fmt.Sprintf("%s on %v already has these initiator and target IDs, but leads to %s", s.Name, s.Port,
		s.Destination())
}

// Login makes one attempt, with smaller messages if the target asks for them. If the path is attached, by
// anyone, it returns that session. A refusal is a [*login.RejectError] or a [*connection.RejectError].
func (d Driver) Login(ctx context.Context, r Request) (s Session, reused bool, err error) {
	if _, err := r.Line(); err != nil {
		return s, false, err
	}
	lock, err := d.lock(ctx, r.Port.String())
	if err != nil {
		return s, false, err
	}
	defer lock.Close()
	if err := d.need(ctx, "ib_srp", "sys/class/infiniband_srp"); err != nil {
		return s, false, err
	}
	if err := d.need(ctx, "sd_mod", "sys/class/scsi_disk"); err != nil {
		return s, false, err
	}
	if _, err := d.FinishLogin(ctx, r.Port); err != nil {
		return s, false, err
	}

	// The kernel leaves initiator_ext out of these vendors' port IDs, so a second session would evict the first.
	if ib.IsTopspinOrCisco(r.Target.IOCGUID) {
		similar, err := d.Rivals(r)
		if i := slices.IndexFunc(similar, func(s Session) bool { return s.Serves(r) }); i >= 0 {
			similar[i].adopt(r)
			return similar[i], true, err
		}
	}

	size := cmp.Or(r.Options[sizeKey], defaults.MaxIULen)
	size = min(size, cmp.Or(r.Target.MessageSize, size))
	if size < defaults.MaxIULen {
		r = d.fit(r, size)
	}
	s, reused, err = d.addSized(ctx, r, lock)
	for _, smaller := range defaults.SmallerIULens() {
		if isTooLarge(err) && smaller < size {
			s, reused, err = d.addSized(ctx, d.fit(r, smaller), lock)
		}
	}
	if isTooLarge(err) && d.MaxImmediateData() > 0 {
		err = errcode.Wrap(errcode.Refused, err, "An older ib_srp cannot make its messages smaller while it uses "+
			"immediate data. Write N to /sys/module/ib_srp/parameters/use_imm_data, and try again. "+
			"If that does not help, check the target's configuration.")
	}
	return s, reused, err
}

func isTooLarge(err error) bool {
	rej, ok := errors.AsType[*login.RejectError](err)
	return ok && rej.Reason == srp.RejectIUTooLarge
}

// addSized is add. It leaves the size of the messages to a module that refuses the key for it.
// Some modules have immediate data but not that key, and only a write tells.
func (d Driver) addSized(ctx context.Context, r Request, lock *os.File) (s Session, reused bool, err error) {
	s, reused, err = d.add(ctx, r, lock)
	if !errors.Is(err, errNoSizeKey) {
		return s, reused, err
	}
	r.Options = maps.Clone(r.Options)
	delete(r.Options, sizeKey)
	return d.add(ctx, r, lock)
}

var errNoSizeKey = errors.New("this ib_srp does not know " + sizeKey)

// refusesSizeKey reports whether a write has failed because the module does not know sizeKey.
func refusesSizeKey(errno unix.Errno, log []string) bool {
	return errno == unix.EINVAL && slices.ContainsFunc(log, func(line string) bool {
		return strings.Contains(line, "unknown parameter or missing value '"+sizeKey)
	})
}

// fit limits r's messages to size. The kernel would not lower the number of their descriptors to match.
func (d Driver) fit(r Request, size int) Request {
	const fixed, descriptor, key = 68, 16, "cmd_sg_entries"
	parameters, options := sysfs.At(d.Root, "sys/module/ib_srp/parameters"), make(map[string]int)
	maps.Copy(options, r.Options)
	options[sizeKey] = size
	if parameters.Has(key) && !parameters.Has("use_imm_data") {
		delete(options, sizeKey) // a module without immediate data has no such key
	}
	if most := max((size-fixed)/descriptor, 1); cmp.Or(options[key], int(parameters.Number(key))) > most {
		options[key] = most
	}
	r.Options = options
	return r
}

// add creates the session of r, or returns the one that exists. The caller holds the port's lock.
func (d Driver) add(ctx context.Context, r Request, lock *os.File) (s Session, reused bool, err error) {
	timeout := fmt.Errorf("%w from %s within %v", connection.ErrTimeout, r.Address(), r.Timeout)
	ctx, cancel := context.WithTimeoutCause(ctx, r.Timeout, timeout)
	defer cancel()
	// Only the kernel knows the initiator IDs of others' sessions, so its EEXIST is the test for them.
	err = poll(ctx, "the kernel to remove an old session", func() (bool, error) {
		before, err := d.Rivals(r)
		if err != nil {
			return false, err
		}
		ext := r.Identity.Extension(r.Target)
		if !slices.ContainsFunc(before, func(s Session) bool { return s.Ours() && s.HasExt(ext) }) {
			s, err = d.create(ctx, r, before, lock)
			if !errors.Is(err, unix.EEXIST) {
				return true, err
			}
		}
		s, reused, err = d.existing(r)
		return reused, err
	})
	return s, reused, err
}

// create records a session, and then has the kernel make it. It may return both a session and an error.
func (d Driver) create(ctx context.Context, r Request, before []Session, lock *os.File) (Session, error) {
	line, err := r.Line()
	if err != nil {
		return Session{}, err
	}
	if ctx.Err() != nil {
		return Session{}, context.Cause(ctx)
	}
	if err := d.savePending(r, before); err != nil {
		return Session{}, err
	}
	readLog := d.Log(false)
	done, err := d.AddTarget(ctx, AddTarget{Port: r.Port, Line: line, RDMACM: r.Dest.IsValid(), Trial: r.Trial}, lock)
	log := readLog()
	if errno, refused := err.(unix.Errno); refused { //nolint:errorlint // a bare one is the write's own
		d.dropPending(r.Port)
		if refusesSizeKey(errno, log) {
			return Session{}, errNoSizeKey
		}
		return Session{}, explain(r, errno, log)
	}
	if err != nil && ctx.Err() == nil { // the helper has failed, before its write or after
		s, failure := d.FinishLogin(ctx, r.Port)
		if s.Name != "" {
			return s, failure
		}
	}
	if err != nil {
		return Session{}, err
	}
	defer done()
	s, err := d.FinishLogin(ctx, r.Port)
	if s.Name == "" && err == nil {
		err = unreachable("the login worked, but the kernel's scan for disks failed and it removed the session")
	}
	return s, err
}

// Rivals returns the sessions that the kernel can tell from r only by their initiator IDs.
func (d Driver) Rivals(r Request) ([]Session, error) {
	return d.sessions(func(s Session) bool { return s.IsRival(r) })
}

// IsRival reports whether s has the local port and the target IDs of r.
func (s Session) IsRival(r Request) bool {
	return s.Port == r.Port && s.IOCGUID == r.Target.IOCGUID && s.IDExt == r.Target.IDExt
}

// existing finds the session behind an EEXIST. If there is none, the kernel is removing it.
func (d Driver) existing(r Request) (s Session, found bool, err error) {
	similar, err := d.Rivals(r)
	ext := r.Identity.Extension(r.Target)
	similar = slices.DeleteFunc(similar, func(s Session) bool { return s.Ours() && s.record.Ext != ext })
	if i := slices.IndexFunc(similar, Session.Ours); i >= 0 {
		similar = similar[i : i+1]
	}
	if len(similar) == 0 {
		return s, false, err
	}
	i := slices.IndexFunc(similar, func(s Session) bool { return s.Serves(r) })
	if i < 0 {
		return s, false, &ConflictError{similar[0]}
	}
	s = similar[i]
	if !s.Ours() && len(similar) == 1 {
		s.adopt(r)
	}
	return s, true, err
}

// Serves reports whether s has the destination of r.
func (s Session) Serves(r Request) bool {
	if r.Dest.IsValid() {
		return s.MayLeadTo(r.Dest)
	}
	return s.DGID == r.Target.Addr.GID && s.PKey.Partition() == r.pkey().Partition() && s.ServiceID == r.Target.Service
}

// adopt fills in what sysfs does not show.
func (s *Session) adopt(r Request) {
	initiator, target, _ := r.Identity.PortIDs(r.Target) // Line has checked the class
	s.Initiator = initiator.String()
	s.Target = target.String()
	if r.Dest.IsValid() {
		s.dests = append(s.dests[:0:0], r.Dest)
	}
}
