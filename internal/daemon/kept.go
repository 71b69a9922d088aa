package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/frontend/nbd"
	"github.com/srpinit/srpinit/internal/frontend/socket"
	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/session"
)

// kept is a session of the service, and its disks.
type kept struct {
	*attach.Session
	dir      rundir.Dir
	cfg      config.Config
	frontend frontend
	pool     *bufpool.Bounded
	log      zerolog.Logger
	work     sync.WaitGroup // flushes and checks, which end with the session
	record   api.Record     // but for Service and Disks

	mu    sync.Mutex
	disks []*disk
	saved *api.Record // what the record's file holds; nil before the first save
	// requested is the paths and LUNs of a login that is adding disks, or nil.
	requested *attach.Service
	removed   bool // it has been logged out, and so has no record for good
}

type disk struct {
	lun    *session.LUN
	export *nbd.Export

	// Guarded by kept.mu.
	exposure exposure // nil at first
	unlisted bool
}

func (k *kept) keeping() attach.Keeping {
	return attach.Keeping{
		Recover: true, Persist: true, Log: k.log, OwnLog: true,
		Moved: k.saveActive, Resumed: func() { k.work.Go(k.confirm) },
	}
}

// confirm finds another disk behind a LUN, or one that cannot be fenced, before any I/O does.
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

// save writes the record, unless the session has been logged out.
func (k *kept) save() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	service := k.Service()
	if k.requested != nil {
		service.Merge(k.requested)
	}
	return k.saveLocked(service)
}

func (k *kept) saveLocked(service *attach.Service) error {
	r := k.record
	r.Nexus = convert.EncodeNexus(service)
	for _, d := range k.disks {
		r.Disks = append(r.Disks, api.DiskRecord(d.lun.Info()))
	}
	return k.writeLocked(&r)
}

// saveActive records a move to another path, and nothing else: so small a change fits in a full directory.
func (k *kept) saveActive(active int) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.saved == nil {
		return nil
	}
	r, nexus := *k.saved, *k.saved.Nexus
	r.Nexus, nexus.Active = &nexus, active
	return k.writeLocked(&r)
}

func (k *kept) writeLocked(r *api.Record) error {
	if k.removed {
		return nil
	}
	if err := k.dir.Save(r); err != nil {
		return err
	}
	k.saved = r
	return nil
}

// widen adds another login's paths and LUNs once the record has them, so that I/O never moves to a path that it lacks.
func (k *kept) widen(other *attach.Service) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	wider := k.Service()
	wider.Merge(other)
	if err := k.saveLocked(wider); err != nil {
		return err
	}
	k.Widen(other)
	return nil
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
		added = append(added, &disk{lun: l, export: socket.NewExport(k.Session, l, k.record.ReadOnly)})
	}
	k.change(func() {
		k.disks = append(k.disks, added...)
		slices.SortFunc(k.disks, func(a, b *disk) int { return cmp.Compare(a.lun.Info().Number, b.lun.Info().Number) })
	})
	var unsaved error
	if !takeOver {
		unsaved = k.save()
	}
	if unsaved != nil && len(added) == 0 {
		return []error{unsaved}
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
	a.Frontend, a.Socket, a.Path = attach.Frontend(k.record.Frontend), k.record.Socket, k.record.Name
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
	if err := d.lun.WriteErr(); err != nil && described.Problem == "" {
		described.Problem = attach.UnfencedProblem(err)
	}
	return described
}
