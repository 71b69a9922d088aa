package up

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/linux/flock"
)

// reactionTime is our choice: how soon a daemon acts on a sign of a change.
const reactionTime = time.Second

// Reconcile keeps the machine matching the file until ctx ends, and then leaves it as it is.
// It calls seen with the state of everything each time that it has looked.
// After an up with another configuration, it changes nothing until one with its own.
func (rc *Reconciler) Reconcile(ctx context.Context, seen func([]Step)) {
	suppressed, log := SuppressedIn(rc.RunDir), rc.log().Output(&changes{out: rc.Console})
	var inCharge, wasDown bool
	for reported := outdatedError(""); ctx.Err() == nil; {
		var err error
		if !inCharge {
			err = rc.change(ctx, func(s *survey) { s.record.Digest = rc.digest() })
			inCharge = err == nil
		}
		isDown := suppressed.Has(rc.id())
		if isDown && !wasDown {
			rc.log().Info().
				Msg("the config file's targets and mounts have been taken down, and stay down until `srpinit up`")
			seen(rc.idle())
		} else if !isDown && err == nil {
			err = rc.reconcileUntilDown(ctx, seen)
		}
		newer, outdated := errors.AsType[outdatedError](err)
		if outdated && newer != reported {
			rc.log().Info().Msg(newer.Error())
			if rc.Outdated != nil {
				rc.Outdated()
			}
		} else if !outdated && err != nil && ctx.Err() == nil {
			log.Error().Err(err).Msg("cannot apply the config file; trying again")
		}
		reported, wasDown = newer, isDown
		select {
		case <-time.After(reactionTime):
		case <-ctx.Done():
		}
	}
}

// outdatedError is the digest of the configuration that has replaced a daemon's.
type outdatedError string

func (outdatedError) Error() string {
	return "`srpinit up` has used another configuration, so the daemon no longer applies this one"
}

func (rc *Reconciler) idle() []Step {
	return (&run{targets: rc.targets(false), mounts: rc.mounts()}).steps()
}

// reconcileUntilDown keeps the machine matching the state until that is taken down, or ctx ends.
func (rc *Reconciler) reconcileUntilDown(ctx context.Context, seen func([]Step)) (err error) {
	leave, err := rc.lockState(ctx, flock.Shared)
	if err != nil {
		return err
	}
	defer leave()
	r, err := rc.newRun(ctx, true)
	if err != nil {
		return err
	}
	for _, dir := range rc.watchedDirs() {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	ctx, stop := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	defer func() {
		stop()
		watcher.Wait()
		err = errors.Join(err, r.finish(ctx))
	}()
	view := &fabricView{appeared: make(chan struct{}, 1)}
	if slices.ContainsFunc(r.targets, (*target).onFabric) {
		watcher.Go(func() { rc.watch(ctx, view) })
	}
	pace := newPacer(rc)
	defer pace.close()
	for ctx.Err() == nil && !SuppressedIn(rc.RunDir).Has(rc.id()) {
		due := pace.due(r)
		if due && (r.pruned.IsZero() || len(r.steps()) > 0 || r.replaced()) {
			if err := r.pass(ctx); err != nil {
				return err
			}
		}
		r.start(ctx)
		if due {
			r.narrate()
			seen(r.steps()[len(r.dropped):])
		}
		longest, bell := pace.sleep(r)
		if r.await(ctx, longest, bell, view.appeared) {
			r.wake(ctx, view)
		}
	}
	return nil
}

// Tend looks after the kernel's sessions until ctx ends, whichever file or command has made them.
func (rc *Reconciler) Tend(ctx context.Context) {
	if err := rc.withHost(func(h *attach.Host) error { h.Tend(ctx); return nil }); err != nil {
		rc.log().Error().Err(err).Msg("cannot monitor the kernel's sessions")
	}
}

// replaced reports whether the record has the digest of another configuration. It reads no session.
func (r *run) replaced() bool {
	stored, err := r.readRecord()
	return err == nil && stored.Digest != "" && stored.Digest != r.digest
}

// notice makes the targets due whose sessions or disks have gone, or are no longer suppressed.
func (r *run) notice(s *survey) {
	suppressed := SuppressedIn(r.RunDir)
	for _, t := range r.targets {
		lost := s.partial == nil && slices.ContainsFunc(t.Sessions, func(a backend.Attachment) bool {
			return !s.has(a.Key())
		})
		released := len(t.skipped) > 0 &&
			slices.ContainsFunc(t.suppressed, func(key string) bool { return !suppressed.Has(key) })
		if t.busy {
			continue
		}
		if r.noticeDisks(s, t) || lost || released {
			t.Sessions = slices.DeleteFunc(slices.Clone(t.Sessions), func(a backend.Attachment) bool { return !s.has(a.Key()) })
			t.due, t.known = time.Now(), nil
			t.log.reset()
		}
	}
}

// noticeDisks logs the disks that t's sessions have lost, and reports whether a login could bring one back.
func (r *run) noticeDisks(s *survey, t *target) (lost bool) {
	t.Sessions = slices.Clone(t.Sessions) // the metrics may be reading them
	for i, before := range t.Sessions {
		n := slices.IndexFunc(s.sessions, func(a backend.Attachment) bool {
			return a.Name == before.Name && a.Key() == before.Key()
		})
		// A scan needs the path.
		if n < 0 || s.sessions[n].Frontend != backend.Kernel || s.sessions[n].State != backend.Running {
			continue
		}
		now := s.sessions[n]
		for _, d := range before.Disks {
			kept := slices.ContainsFunc(now.Disks, func(kept backend.Disk) bool { return kept.Number == d.Number })
			if !kept && !slices.Contains(now.Retired, d.Number) {
				r.log().Warn().Str("target", t.Name).Str("path", now.Name).Uint64("lun", d.Number).Str("device",
					d.Device).Msg("a disk has gone")
				lost = lost || now.Ours
			}
		}
		t.Sessions[i].Disks = slices.DeleteFunc(slices.Clone(now.Disks), func(d backend.Disk) bool {
			return len(t.entry.LUNs) > 0 && !slices.Contains(t.entry.LUNs, d.Number)
		})
	}
	t.Devices = devicesOf(t.Sessions)
	return lost
}

// leftAlone reports whether m is not to be mounted now. One that a person has unmounted
// stays so for as long as its disk is attached, since that is the first half of a logout.
func (r *run) leftAlone(s *survey, m *mount) bool {
	made, ours := s.record.Mounts[m.Name]
	switch {
	case ours && s.table.At(m.Name) == made.Device:
		return false
	case ours && (s.partial != nil || slices.ContainsFunc(s.sessions, made.isOn)):
		m.set(Skip, errors.New("it was unmounted by hand, and stays so until `srpinit up`"))
		return true
	}
	delete(s.record.Mounts, m.Name)
	return m.failed() && time.Now().Before(m.retry)
}

func (r mountRecord) isOn(a backend.Attachment) bool {
	return slices.ContainsFunc(a.Disks, func(d backend.Disk) bool { return d.HasWWID(r.WWID) })
}
