package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/blockdev"
	"github.com/srpinit/srpinit/internal/bufpool"
	"github.com/srpinit/srpinit/internal/fanout"
	"github.com/srpinit/srpinit/internal/nbd"
	"github.com/srpinit/srpinit/session"
)

// kept is a session of the service, and its disks.
type kept struct {
	*attach.Session
	dir      Dir
	cfg      config.Config
	frontend frontend
	pool     *bufpool.Bounded
	log      zerolog.Logger
	work     sync.WaitGroup // flushes and checks, which end with the session
	record   record         // but for Service and Disks

	mu     sync.Mutex
	disks  []*disk
	onDisk bool // the record is to be kept up to date
}

type disk struct {
	lun    *session.LUN
	export *nbd.Export

	// Guarded by kept.mu.
	exposure exposure // nil at first
	unlisted bool
}

func (k *kept) keeping() attach.Keeping {
	return attach.Keeping{Recover: true, Persist: true, Moved: k.save, Resumed: func() { k.work.Go(k.confirm) }, Log: k.log}
}

// confirm finds another disk behind a LUN before any I/O does.
func (k *kept) confirm() {
	for _, d := range k.list() {
		if err := d.lun.Confirm(); errors.Is(err, session.ErrChanged) {
			k.log.Error().Err(err).Msg("the disk fails all I/O")
		}
	}
}

func (k *kept) close() error {
	defer k.work.Wait()
	return k.Close()
}

// save writes the record, unless the session is yet to have one or has been logged out.
func (k *kept) save() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.onDisk {
		return nil
	}
	r := k.record
	r.Service = k.Service()
	for _, d := range k.disks {
		r.Disks = append(r.Disks, diskRecord(d.lun.Info()))
	}
	return k.dir.save(&r)
}

func (k *kept) change(f func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	f()
}

func (k *kept) list() (disks []*disk) {
	k.change(func() { disks = slices.Clone(k.disks) })
	return disks
}

// add records disks, and only then exposes them. One that fails hides no other.
func (k *kept) add(ctx context.Context, luns []*session.LUN, takeOver bool) (failures []error) {
	var added []*disk
	for _, l := range luns {
		added = append(added, &disk{lun: l, export: k.NewExport(l, k.record.ReadOnly)})
	}
	k.change(func() {
		k.disks, k.onDisk = append(k.disks, added...), true
		slices.SortFunc(k.disks, func(a, b *disk) int { return cmp.Compare(a.lun.Info().Number, b.lun.Info().Number) })
	})
	var unsaved error
	if !takeOver {
		unsaved = k.save()
	}
	for _, d := range added {
		e, err := exposure(nil), unsaved
		if err == nil {
			e, err = k.frontend.expose(ctx, k, d, takeOver)
		}
		if k.change(func() { d.exposure = e }); err != nil {
			failures = append(failures, fmt.Errorf("LUN %d: %w", d.lun.Info().Number, err))
		}
		if err != nil && (!takeOver || errors.Is(err, errGone)) { // a device that is still there needs its record
			k.forget(d)
		}
	}
	return failures
}

func (k *kept) forget(d *disk) {
	k.change(func() { k.disks = slices.DeleteFunc(k.disks, func(other *disk) bool { return other == d }) })
	if err := k.save(); err != nil {
		k.log.Warn().Err(err).Msg("cannot record that a disk has gone")
	}
}

func (k *kept) attachment() attach.Attachment {
	a := k.Attachment()
	a.Frontend, a.Socket, a.Path = k.record.Frontend, k.record.Socket, k.record.Path
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, d := range k.disks {
		if d.exposure != nil {
			a.Disks = append(a.Disks, d.describeLocked())
		}
	}
	return a
}

func (d *disk) describeLocked() attach.Disk {
	described := attach.Disk{Info: d.lun.Info()}
	if described.ReadOnly = d.export.ReadOnly; d.unlisted {
		described.Problem = "the target no longer has it"
	} else if err := d.lun.Err(); err != nil {
		described.Problem = err.Error()
	}
	d.exposure.describe(&described)
	return described
}

// settleTime is our choice. It covers a takeover with the default packet lifetime.
const settleTime = 5 * time.Second

func (k *kept) settle(ctx context.Context) session.State {
	ctx, cancel := context.WithTimeout(ctx, settleTime)
	defer cancel()
	for {
		if state, _ := k.State(); state != session.Paused || ctx.Err() != nil {
			return state
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// extend adds the wanted LUNs that have no disk yet, and touches no other.
func (k *kept) extend(ctx context.Context) []error {
	if k.settle(ctx) != session.Running {
		return []error{attach.ErrNoPath}
	}
	luns, err := k.Scan(ctx)
	if kind, _ := attach.Diagnose(err); kind == attach.NotFound { // the caller knows which of them it has named
		err = nil
	}
	for _, d := range k.list() {
		luns = slices.DeleteFunc(luns, d.sameLUN)
	}
	return append(k.add(ctx, luns, false), err)
}

func (d *disk) sameLUN(l *session.LUN) bool { return l.Info().Number == d.lun.Info().Number }

// rescan adds, grows and removes disks. One with a problem goes if nobody uses it, and then its LUN is free for another.
func (k *kept) rescan(ctx context.Context, unused []string) (failures []error) {
	if k.settle(ctx) != session.Running {
		return []error{attach.ErrNoPath}
	}
	luns, err := k.Scan(ctx)
	kind, _ := attach.Diagnose(err)
	whole := err == nil || kind == attach.NotFound
	if !whole {
		failures = append(failures, err)
	}
	for _, d := range k.list() {
		listed := slices.ContainsFunc(luns, d.sameLUN)
		if listed {
			if err := d.lun.Refresh(ctx); err != nil && !errors.Is(err, session.ErrChanged) {
				failures = append(failures, err)
			}
		}
		var now attach.Disk
		k.change(func() { d.unlisted = !listed && whole; now = d.describeLocked() })
		if now.Problem == "" || d.exposure.inUse() || now.Device != "" && !slices.Contains(unused, now.Device) {
			luns = slices.DeleteFunc(luns, d.sameLUN)
			continue
		}
		k.log.Warn().Uint64("lun", now.Number).Str("because", now.Problem).Msg("removing a disk")
		failures = append(failures, d.exposure.remove())
		d.exposure.wait()
		k.forget(d)
	}
	failures = append(failures, k.add(ctx, luns, false)...)
	for _, d := range k.list() { // now that the record has the new sizes
		d.export.Grow(d.lun.Info().Size)
	}
	return failures
}

// flush fails unless a logout would lose nothing. The client's claims on the devices last only as long as ctx.
func (k *kept) flush(ctx context.Context) error {
	if err := k.idle(); err != nil {
		return err
	}
	flushed := make(chan error, 1)
	k.work.Go(func() { flushed <- k.sync() })
	select {
	case err := <-flushed:
		return cmp.Or(err, context.Cause(ctx), k.idle())
	case <-ctx.Done():
		return attach.Fail(attach.TimedOut, fmt.Errorf("%w: %w", blockdev.ErrFlush, context.Cause(ctx)), attach.AfterSlowFlush)
	}
}

func (k *kept) idle() error {
	if state, _ := k.State(); state != session.Running {
		return blockdev.ErrBlocked
	}
	for _, d := range k.list() {
		if d.exposure.inUse() {
			return fmt.Errorf("export %s %w by a client", d.export.Names[0], blockdev.ErrHeld)
		}
	}
	return nil
}

func (k *kept) sync() error {
	for _, d := range k.list() {
		var skip bool
		if k.change(func() { skip = d.unlisted || d.export.ReadOnly }); skip {
			continue
		}
		if err := d.lun.Sync(); err != nil && !errors.Is(err, session.ErrChanged) {
			return fmt.Errorf("%w: %w", blockdev.ErrFlush, err)
		}
	}
	return nil
}

// remove logs out, and ends all that is left of the session.
func (k *kept) remove() (err error) {
	if failure := k.close(); failure != nil {
		k.log.Warn().Err(failure).Msg("the target did not confirm the logout")
	}
	for _, d := range k.list() {
		err = errors.Join(err, d.exposure.remove())
		d.exposure.wait()
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.disks, k.onDisk = nil, false
	if failure := os.Remove(k.dir.recordFile(k.record.Path)); !errors.Is(failure, fs.ErrNotExist) {
		err = errors.Join(err, failure)
	}
	return err
}

// leave hands sessions on to a successor. The disks stop answering first, so that no I/O sees a session end.
func leave(sessions []*kept) {
	var exposures []exposure
	for _, k := range sessions {
		k.change(func() {
			for _, d := range k.disks {
				if d.exposure != nil {
					exposures = append(exposures, d.exposure)
				}
			}
		})
	}
	for _, e := range exposures {
		e.leave()
	}
	fanout.Map(max(1, len(sessions)), sessions, (*kept).close) // the successor fences, whatever the target says
	for _, e := range exposures {
		e.wait()
	}
}
