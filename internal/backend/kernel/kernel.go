// Package kernel is the backend that hands sessions to Linux's ib_srp.
//
// It chooses the initiator IDs and the order of logins, keeps the timers fit for dm-multipath, and checks paths and
// LUNs without disturbing them. Package ibsrp beneath it speaks to sysfs.
package kernel

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Backend is ib_srp on the local ports.
type Backend struct {
	// Drains is the ports on which it makes no session.
	Drains resolve.Drains
	// Recorded, if set, returns the userspace sessions that a daemon runs, or that wait for one.
	Recorded func() []backend.Attachment

	cfg      config.Config
	driver   ibsrp.Driver
	ports    *localport.Ports
	resolver *resolve.Resolver
	log      zerolog.Logger

	// flushes is what the logouts have flushed.
	flushes ibsrp.Flushes
	// maxImmediateData is read when first needed.
	maxImmediateData func() int
}

var _ backend.Backend = (*Backend)(nil)

// New returns a backend on ports.
func New(cfg config.Config, driver ibsrp.Driver, ports *localport.Ports, log zerolog.Logger) *Backend {
	return &Backend{
		cfg: cfg, driver: driver, ports: ports, resolver: resolve.New(cfg, ports, log), log: log,
		maxImmediateData: sync.OnceValue(driver.MaxImmediateData),
	}
}

// SessionOf returns the kernel's view of a. It is zero if a belongs to another backend.
func SessionOf(a backend.Attachment) ibsrp.Session {
	s, _ := a.Handle.(ibsrp.Session)
	return s
}

// List implements [backend.Backend].
func (b *Backend) List(context.Context) (attachments []backend.Attachment, err error) {
	sessions, err := b.driver.Sessions()
	for _, s := range sessions {
		attachments = append(attachments, b.Describe(s))
	}
	return attachments, err
}

// Describe returns a session with the disks that it has now.
func (b *Backend) Describe(s ibsrp.Session) backend.Attachment {
	disks, _ := b.driver.Disks(s)
	return b.newAttachment(s, disks)
}

func (b *Backend) newAttachment(s ibsrp.Session, disks []ibsrp.Disk) backend.Attachment {
	a := backend.Attachment{
		Frontend: backend.Kernel, Name: s.Name, Port: s.Port.String(), Address: s.Address(), IOCGUID: s.IOCGUID,
		IDExt:     s.IDExt,
		Initiator: s.Initiator, Target: s.Target, State: s.State, QueueDepth: s.QueueDepth, Retries: s.Retries,
		Ours: s.Ours(), Handle: s,
		Reason: s.Reason, Channels: s.Channels, Retired: b.driver.Retired(s),
	}
	for _, d := range disks {
		a.Disks = append(a.Disks, b.describeDisk(s, d))
	}
	return a
}

// Logout implements [backend.Backend].
func (b *Backend) Logout(ctx context.Context, a backend.Attachment, force bool) error {
	maps := b.mapsOf(a)
	err := b.driver.Logout(ctx, SessionOf(a), force, &b.flushes)
	if (errors.Is(err, blockdev.ErrHeld) || errors.Is(err, blockdev.ErrFlush)) && b.noteGone(ctx, a) {
		err = b.driver.Logout(ctx, SessionOf(a), force, &b.flushes)
	}
	if err == nil {
		b.tidyAfter(ctx, SessionOf(a), maps)
	}
	if errcode.Of(err) == errcode.TimedOut && !errors.Is(err, blockdev.ErrFlush) {
		err = errcode.Wrap(errcode.TimedOut, err,
			"The kernel is still working on it; `srpinit status` and dmesg show its progress.")
	}
	return err
}

// noteGone keeps the LUNs that the target has unmapped from blocking a's logout, and reports whether there are any.
func (b *Backend) noteGone(ctx context.Context, a backend.Attachment) (found bool) {
	if ctx.Err() != nil {
		return false
	}
	l := b.lookAt(ctx, []backend.Attachment{a}, false)[0]
	for _, d := range l.disks {
		if l.survey.Findings[d.Number].Gone {
			b.flushes.NoteGone(l.Session, d)
			found = true
		}
	}
	return found
}

// tidyAfter removes what a session that has been logged out leaves behind: its notes, and maps with no other path.
func (b *Backend) tidyAfter(ctx context.Context, s ibsrp.Session, maps []multipath.Map) {
	if err := b.driver.Forget(s); err != nil {
		b.log.Warn().Err(err).Str("path", s.Name).Msg("cannot remove the notes of a session")
	}
	for _, m := range maps {
		exists := func(path string) bool { return b.driver.Block(path).Sysfs().Has("") }
		if _, isMap := multipath.MapUnder(m.Device); !isMap || slices.ContainsFunc(m.Paths(), exists) {
			continue
		}
		if b.Multipathd().AwaitIdle(ctx, m, true) == nil {
			_ = m.RemoveIdle(ctx) // multipathd may be quicker
		}
	}
}

// LeadsTo implements [backend.Backend].
func (b *Backend) LeadsTo(a backend.Attachment, t config.Target, dest netip.AddrPort) bool {
	s := SessionOf(a)
	switch {
	case t.InitiatorExt != nil && !s.HasExt(*t.InitiatorExt):
		return false
	case t.Host == "":
		return s.DGID == t.DGID && (t.PKey == 0 || t.PKey.Partition() == s.PKey.Partition()) &&
			(t.SGID == mad.GID{} || t.SGID == s.SGID)
	}
	if owner := b.ports.Owner(t.Source); t.Source.IsValid() && (owner == nil || owner.ID() != localport.ID(s.Port)) {
		return false
	}
	return s.MayLeadTo(dest)
}

// loginWait is our choice: how long a logout waits for the kernel's logins that are under way.
const loginWait = 20 * time.Second

// AwaitLogins waits for the kernel's logins that are under way, so that a logout sees their sessions.
// They may be of a process that has been killed.
func (b *Backend) AwaitLogins(ctx context.Context) {
	limit := loginWait
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, errors.New("the kernel is still working on it"))
	defer cancel()
	if err := b.driver.AwaitLogins(ctx); err != nil {
		b.log.Warn().Err(err).Msg("a session may still appear")
	}
}

// PrepareLogins starts what a later login through the kernel needs, so that it is quick.
func (b *Backend) PrepareLogins() { b.driver.PrepareLogins() }

// AddTargetLine returns what ibsrpdm -c prints for a service. It keeps the target's own spelling of
// id_ext, and states the size of its messages if those of a loaded ib_srp would be too large.
// The options, each KEY=VALUE, go where srp_daemon puts its own.
func (b *Backend) AddTargetLine(t ioc.Target, options ...string) string {
	c := t.Controller
	_, idExt, _ := srp.ParseServiceName(t.Service.Name)
	line := fmt.Sprintf("id_ext=%s,ioc_guid=%v,dgid=%v,pkey=%04x,service_id=%v", idExt, c.GUID, t.Addr.GID,
		uint16(t.Addr.PKey), t.Service.ID)
	if c.Class != ioc.ClassSRP {
		line += fmt.Sprintf(",io_class=%04x", uint16(c.Class))
	}
	for _, option := range options {
		line += "," + option
	}
	if b.maxImmediateData() > c.MessageSize && !strings.Contains(line, ",max_it_iu_size=") {
		line += fmt.Sprintf(",max_it_iu_size=%d", c.MessageSize)
	}
	return line
}

// AllowedBy reports whether a scan with those rules would log in to a.
func AllowedBy(a backend.Attachment, rules config.Rules) bool {
	s := SessionOf(a)
	service := config.Target{IDExt: s.IDExt, IOCGUID: s.IOCGUID, ServiceID: s.ServiceID, DGID: s.DGID, PKey: s.PKey}
	_, ok := rules.Admit(service, false)
	return ok && s.PKey != 0
}
