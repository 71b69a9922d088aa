package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"github.com/srpinit/srpinit/internal/attach"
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
	return s.record != nil && attach.Frontend(s.record.Frontend) == attach.Socket
}

// takeOverAll resumes every recorded session. One that fails does not keep the others' I/O waiting.
func (r *registry) takeOverAll(ctx context.Context) {
	var records []*api.Record
	records, r.unreadable = r.dir.Records()
	for _, rec := range records {
		_ = r.takeOverOrStrand(ctx, rec) // takeOverFailure reports it
	}
	if err := r.takeOverFailure(); err != nil {
		r.machine.Log.Error().Err(err).Msg("a session is not served")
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
	if r.frontends[attach.Frontend(rec.Frontend)] == nil {
		return fmt.Errorf("this srpinit has no frontend %q", attach.Frontend(rec.Frontend))
	}
	h, cfg, err := r.host(rec.Settings, nil)
	if err != nil {
		return err
	}
	defer h.Close()
	var disks []session.Info
	for _, d := range rec.Disks {
		disks = append(disks, session.Info(d))
	}
	clean, err := r.dir.TakeClean(rec)
	if err != nil {
		return err
	}
	nexus := convert.DecodeNexus(rec.Nexus)
	k := r.prepare(*rec, nexus, cfg)
	k.saved = rec
	k.change(func() { k.Session = h.Resume(nexus, disks, clean, k.keeping()) })
	for _, err := range k.add(ctx, k.Disks, true) {
		if !errors.Is(err, errGone) {
			leave([]*kept{k})
			return err
		}
		k.log.Warn().Err(err).Msg("dropping a disk")
	}
	if len(k.list()) > 0 {
		r.admit(k)
		return nil
	}
	defer r.drop(k)
	return k.remove()
}

// listStranded returns the stranded sessions in the order of their paths.
func (r *registry) listStranded() (stranded []strandedSession) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, path := range slices.Sorted(maps.Keys(r.stranded)) {
		stranded = append(stranded, r.stranded[path])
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
	next := "Mend the cause, or remove that file to give the session up, and restart the service. " +
		"Without the file, a ublk device's I/O waits until a reboot."
	if onlySockets {
		next = "Fix the cause and run `srpinit rescan`, or give the session up with `srpinit logout --force`."
	}
	return errcode.Wrap(errcode.Failed, fmt.Errorf("cannot take over %w", cause), next)
}

// strandedAttachments describes the stranded sessions that a command can act on.
func (r *registry) strandedAttachments() (attachments []attach.Attachment) {
	for _, s := range r.listStranded() {
		if s.hasSocket() {
			attachments = append(attachments, rundir.Describe(s.record, "the daemon could not take it over"))
		}
	}
	return attachments
}

// strandedSocket returns the record of the session at path if that is stranded and has a socket, or else nil.
func (r *registry) strandedSocket(path string) *api.Record {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.stranded[path]; s.hasSocket() {
		return s.record
	}
	return nil
}

// withStranded runs f, while no other operation does, if the session at path is stranded and has a socket.
func (r *registry) withStranded(ctx context.Context, path string, f func(*api.Record) error) error {
	rec := r.strandedSocket(path)
	if rec == nil {
		return nil
	}
	done, err := r.exclude(ctx, convert.DecodeNexus(rec.Nexus).Key())
	if err != nil {
		return err
	}
	defer done()
	return f(rec)
}

// retryTakeOver resumes the stranded socket session that has a key, if there is one.
// The caller must exclude other operations on that key.
func (r *registry) retryTakeOver(ctx context.Context, key string) error {
	for _, s := range r.listStranded() {
		if !s.hasSocket() || convert.DecodeNexus(s.record.Nexus).Key() != key {
			continue
		}
		// The last attempt may have recorded a move to another path.
		rec, err := r.dir.Record(s.record.Name)
		switch {
		case errors.Is(err, fs.ErrNotExist): // a person has given the session up
			return r.giveUp(s.record)
		case err != nil:
			return explainTakeOver(err, true)
		}
		return explainTakeOver(r.takeOverOrStrand(ctx, rec), true)
	}
	return nil
}

// giveUp removes all that is left of a stranded session.
func (r *registry) giveUp(rec *api.Record) error {
	if r.strandedSocket(rec.Name) != rec {
		return fmt.Errorf("another command has just changed %s", rec.Name)
	}
	if err := r.dir.Remove(rec); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.stranded, rec.Name)
	delete(r.names, rec.Name)
	return nil
}
