package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/session"
)

// strandedSession is a session whose takeover has failed. Its record stays.
//
// With a socket, no I/O waits in the kernel. So a command on such a session tries the takeover again,
// and a forced logout gives the session up. With block devices, only a restart of the daemon tries again.
type strandedSession struct {
	record *api.Record
	err    error
}

func (s strandedSession) hasSocket() bool {
	return s.record != nil && backend.Frontend(s.record.Frontend) == backend.Socket
}

func keyOf(rec *api.Record) string { return convert.DecodeNexus(rec.Nexus).Key() }

// takeOverAll resumes every recorded session. One that fails does not keep the others' I/O waiting.
func (r *registry) takeOverAll(ctx context.Context) {
	records, err := r.dir.Records()
	r.unreadable = err
	for _, rec := range records {
		_ = r.takeOverOrStrand(ctx, rec) // takeOverFailure reports it
	}
	if err := r.takeOverFailure(); err != nil {
		r.log.Error().Err(err).Msg("cannot take over a session of the previous daemon")
	}
}

// takeOverOrStrand resumes a session, or else notes it as stranded.
func (r *registry) takeOverOrStrand(ctx context.Context, rec *api.Record) error {
	err := r.takeOver(ctx, rec)
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil {
		delete(r.stranded, rec.Name)
		return nil
	}
	err = fmt.Errorf("%s: %w", r.dir.RecordFile(rec.Name), err)
	r.stranded[rec.Name] = strandedSession{rec, err}
	return err
}

// takeOver resumes a predecessor's session. Its target need not be there. After an error, the record stays.
func (r *registry) takeOver(ctx context.Context, rec *api.Record) error {
	if r.frontends[backend.Frontend(rec.Frontend)] == nil {
		return fmt.Errorf("this srpinit has no frontend %q", rec.Frontend)
	}
	host, cfg, err := r.newInitiator(rec.Settings, nil)
	if err != nil {
		return err
	}
	defer host.Close()
	if rec.Version == api.VerbsRecordVersion {
		if err := host.ports.CheckBuild(); err != nil {
			return fmt.Errorf("it uses an RDMA adapter, and %w", err)
		}
	}
	clean, err := r.dir.TakeClean(rec)
	if err != nil {
		return fmt.Errorf("remove the marks of its clean disks: %w", err)
	}
	formerWWIDs := make(map[uint64]string)
	disks := convert.Each(rec.Disks, func(d api.DiskRecord) (info session.Info) {
		info, formerWWIDs[d.Number] = convert.RecordedDisk(rec, d)
		return info
	})
	nexus := convert.DecodeNexus(rec.Nexus)

	m := r.reserve(*rec, nexus, cfg)
	m.saved = rec
	// The session reconnects at once. The lock keeps its callbacks waiting until m has it.
	m.withLock(func() { m.Session = host.Resume(nexus, disks, clean, m.recoveryOptions()) })
	if err := m.takeOverDisks(ctx, formerWWIDs); err != nil {
		handOff([]*managedSession{m})
		return err
	}
	if len(rec.Disks) > 0 && len(m.listDisks()) == 0 { // a session that had none left waits for LUNs
		defer r.drop(m)
		return m.remove()
	}
	r.add(m)
	return nil
}

// takeOverDisks serves the exports that a predecessor has left, and drops the disks whose devices have been removed.
// It returns the first other failure. Such a disk stays in the record, as its device may still be there.
func (m *managedSession) takeOverDisks(ctx context.Context, formerWWIDs map[uint64]string) (first error) {
	disks := m.insertDisks(m.Disks, func(l *user.Disk) string { return formerWWIDs[l.Info().Number] })
	for i, err := range m.present(ctx, disks, m.newPresentation(true)) {
		d := disks[i]
		if err == nil {
			continue
		}
		err = fmt.Errorf("LUN %d: %w", d.number(), err)
		if errors.Is(err, errGone) {
			m.log.Warn().Err(err).Msg("dropping a disk")
			m.dropDisk(d)
		} else if first == nil {
			first = err
		}
	}
	return first
}

// listStranded returns the stranded sessions in the order of their names.
func (r *registry) listStranded() (stranded []strandedSession) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(r.stranded)) {
		stranded = append(stranded, r.stranded[name])
	}
	return stranded
}

// takeOverFailure says why some records have no session, or is nil.
func (r *registry) takeOverFailure() error {
	errs := []error{r.unreadable}
	onlySockets := r.unreadable == nil
	for _, s := range r.listStranded() {
		errs = append(errs, s.err)
		onlySockets = onlySockets && s.hasSocket()
	}
	return explainTakeOver(errors.Join(errs...), onlySockets)
}

// explainTakeOver adds the next step to the cause of a failed takeover, which may be nil.
func explainTakeOver(cause error, onlySockets bool) error {
	if cause == nil {
		return nil
	}
	hint := "Fix the cause, or remove that file to give the session up, and restart the daemon. Without the file, " +
		"a ublk device's I/O waits until a reboot."
	if onlySockets {
		hint = "Fix the cause and run `srpinit rescan`, or give the session up with `srpinit logout --force`."
	}
	if errors.Is(cause, verbs.ErrNotBuilt) {
		hint = "Install the package srpinit-verbs, or build with `-tags verbs`. Then stop this daemon, " +
			"and run `srpinit-verbs daemon`. The disks stay."
	}
	return errcode.Wrap(errcode.Failed, fmt.Errorf("cannot take over %w", cause), hint)
}

// explainAbsent says why no session has a name.
func (r *registry) explainAbsent(name string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.stranded[name]; errors.Is(s.err, verbs.ErrNotBuilt) {
		return explainTakeOver(s.err, false)
	}
	return errNotAttached(name)
}

// strandedAttachments describes the stranded sessions that a command can act on.
func (r *registry) strandedAttachments() (attachments []backend.Attachment) {
	for _, s := range r.listStranded() {
		if s.hasSocket() {
			attachments = append(attachments, rundir.Describe(s.record, "the daemon could not take it over"))
		}
	}
	return attachments
}

// strandedSocket returns the record of a session if that is stranded and has a socket, or else nil.
func (r *registry) strandedSocket(name string) *api.Record {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.stranded[name]; s.hasSocket() {
		return s.record
	}
	return nil
}

// retryTakeOverOf resumes the session that has a name, if it is stranded and has a socket.
func (r *registry) retryTakeOverOf(ctx context.Context, name string) error {
	rec := r.strandedSocket(name)
	if rec == nil {
		return nil
	}
	unlock, err := r.lockKey(ctx, keyOf(rec))
	if err != nil {
		return err
	}
	defer unlock()
	return r.retryTakeOver(ctx, keyOf(rec))
}

// retryTakeOver resumes the stranded socket session that has a key, if there is one. The caller has locked the key.
func (r *registry) retryTakeOver(ctx context.Context, key string) error {
	for _, s := range r.listStranded() {
		if !s.hasSocket() || keyOf(s.record) != key {
			continue
		}
		// The last attempt may have dropped a disk.
		rec, err := r.dir.Record(s.record.Name)
		if errors.Is(err, fs.ErrNotExist) { // a person has given the session up
			return r.removeStranded(s.record)
		}
		if err == nil {
			err = r.takeOverOrStrand(ctx, rec)
		}
		explained := explainTakeOver(err, true)
		if err != nil && !errcode.Retryable(err) { // up must not wait for what only a person can fix
			return errcode.Wrap(errcode.Of(err), explained, errcode.Hint(explained))
		}
		return explained
	}
	return nil
}

// giveUp logs a stranded session out, by removing its record.
func (r *registry) giveUp(ctx context.Context, rec *api.Record) error {
	unlock, err := r.lockKey(ctx, keyOf(rec))
	if err != nil {
		return err
	}
	defer unlock()
	if r.strandedSocket(rec.Name) != rec {
		return fmt.Errorf("another command has just changed %s", rec.Name)
	}
	return r.removeStranded(rec)
}

func (r *registry) removeStranded(rec *api.Record) error {
	if err := r.dir.Remove(rec); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.stranded, rec.Name)
	delete(r.names, rec.Name)
	return nil
}
