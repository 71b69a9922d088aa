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
	"github.com/srpinit/srpinit/internal/bufpool"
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
