package ibsrp

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Want adds luns to those that a session of ours is to have, or all if there are none.
func (d Driver) Want(ctx context.Context, s Session, luns []uint64) error {
	return d.update(ctx, s, func(r *record) {
		if len(luns) == 0 || len(r.LUNs) == 0 {
			r.LUNs = nil
		} else {
			r.LUNs = slices.Compact(slices.Sorted(slices.Values(slices.Concat(r.LUNs, luns))))
		}
	})
}

// WantOnly replaces the LUNs that a session of ours is to have. None means all.
func (d Driver) WantOnly(ctx context.Context, s Session, luns []uint64) error {
	luns = slices.Compact(slices.Sorted(slices.Values(luns)))
	if slices.Equal(luns, s.LUNs()) {
		return nil
	}
	return d.update(ctx, s, func(r *record) { r.LUNs = luns })
}

// probeTime is how long the unwanted LUNs of a scan may take to become disks. It is our choice.
const probeTime = 2 * time.Second

// dropUnwanted removes the retired LUNs that a scan has added, and any that are not among luns, if there are some.
// The kernel cannot be told before its scan. One that somebody has begun to use meanwhile stays.
func (d Driver) dropUnwanted(ctx context.Context, s Session, luns []uint64) (err error) {
	retired := d.Retired(s)
	numbers, dirs := d.units(s)
	var probes sync.WaitGroup
	defer probes.Wait() // the removal ends an open that waits for a disk
	probing, cancel := context.WithTimeout(ctx, probeTime)
	defer cancel()
	for _, n := range numbers {
		if isWanted(n, luns, retired) {
			continue
		}
		waiting, probed := context.WithCancel(probing)
		probes.Go(func() {
			defer probed()
			d.awaitProbe(waiting, n, d.unit(s, n))
		})
		<-waiting.Done()
		disk, isDisk := d.readDisk(n, dirs[n])
		if !isDisk || d.release(ctx, disk) {
			err = errors.Join(err, d.deleteUnit(ctx, s, n))
		}
	}
	return err
}

// awaitProbe waits until the kernel has read a new unit's partition table. A removal before that logs I/O errors.
// It may outlast ctx, if the disk does not answer.
func (d Driver) awaitProbe(ctx context.Context, lun uint64, unit *sysfs.Dir) {
	if ctx.Err() != nil {
		return // an open could start that read, and nobody would wait for it
	}
	_ = poll(ctx, "a new disk", func() (bool, error) { // the unit is removed anyway
		disk, found := d.readDisk(lun, unit)
		return !isDiskUnit(unit) || found && !d.notYetOpenable(disk), nil
	})
}

// release reports whether a new disk may be deleted. It removes a map that multipathd has just made of it alone.
func (d Driver) release(ctx context.Context, disk Disk) bool {
	m, mapped := multipath.MapOn(d.Block(disk.Device))
	if !mapped {
		return !d.Block(disk.Device).Claimed()
	}
	if d.multipathd().AwaitIdle(ctx, m, false) != nil {
		return false
	}
	return !m.Within([]string{disk.Device}) || m.RemoveIdle(ctx) == nil
}

func isWanted(lun uint64, luns, retired []uint64) bool {
	return (len(luns) == 0 || slices.Contains(luns, lun)) && !slices.Contains(retired, lun)
}

// Lacks returns those of the target's LUNs that a session is to have, and has not.
func (d Driver) Lacks(s Session, listed []uint64) []uint64 {
	numbers, _ := d.units(s)
	// These are read afterwards, as whoever removes a LUN has changed them before.
	retired := d.Retired(s)
	if stored, _ := d.load(s); stored != nil {
		s.record = stored
	}
	return slices.DeleteFunc(slices.Clone(listed), func(n uint64) bool {
		return slices.Contains(numbers, n) || !isWanted(n, s.LUNs(), retired)
	})
}

// Scan adds luns to a session, or all that the target has if there are none. It leaves out the retired ones.
func (d Driver) Scan(ctx context.Context, s Session, luns []uint64) error {
	path := filepath.Join(d.class("scsi_host", s.Name).Path, "scan")
	retired := d.Retired(s)
	if len(luns) == 0 && len(retired) > 0 { // a retired one should not appear even for a moment
		disks, _ := d.Disks(s)
		survey, _ := d.Examine(ctx, s, disks) // without a list, the kernel scans for all
		luns = survey.LUNs
	}
	if len(luns) == 0 {
		err := d.Store(ctx, path, "0 0 -")
		return errors.Join(err, d.dropUnwanted(ctx, s, nil))
	}
	for _, n := range luns {
		if slices.Contains(retired, n) {
			continue
		}
		if err := d.Store(ctx, path, fmt.Sprintf("0 0 %d", n)); err != nil {
			return err
		}
	}
	return nil
}

// Reread has the kernel read a disk's size and write protection again, and returns the disk as it then is.
func (d Driver) Reread(ctx context.Context, s Session, disk Disk) (Disk, error) {
	unit := d.unit(s, disk.Number)
	if err := d.Store(ctx, filepath.Join(unit.Path, "rescan"), "1"); err != nil {
		return disk, fmt.Errorf("read LUN %d again: %w", disk.Number, err)
	}
	if now, ok := d.readDisk(disk.Number, unit); ok {
		return now, nil
	}
	return disk, nil
}

// Revive brings back the disks that the kernel has taken offline. A failure leaves them so.
func (d Driver) Revive(s Session) {
	disks, _ := d.Disks(s)
	for _, disk := range disks {
		if disk.Offline {
			_ = d.unit(s, disk.Number).Write("state", Running+"\n") // it needs the line end
		}
	}
}
