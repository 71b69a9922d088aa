package ibsrp

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// Want adds luns to those that a session of ours has, or all if there are none.
func (d Driver) Want(ctx context.Context, s Session, luns []uint64) error {
	err := d.update(ctx, s, func(r *record) {
		if len(luns) == 0 || len(r.LUNs) == 0 {
			r.LUNs = nil
		} else {
			r.LUNs = slices.Compact(slices.Sorted(slices.Values(slices.Concat(r.LUNs, luns))))
		}
	})
	if err != nil {
		return err
	}
	return d.scan(ctx, s, luns)
}

// dropUnwanted removes the LUNs that a new session was not to have. The kernel cannot be told before its scan.
// One that somebody has begun to use meanwhile stays.
func (d Driver) dropUnwanted(s Session) (err error) {
	if len(s.record.LUNs) == 0 {
		return nil
	}
	numbers, dirs := d.units(s)
	for _, n := range numbers {
		disk, isDisk := d.readDisk(n, dirs[n])
		inUse := isDisk && d.Block(disk.Device).Claimed()
		if !slices.Contains(s.record.LUNs, n) && !inUse {
			err = errors.Join(err, dirs[n].Write("delete", "1"))
		}
	}
	return err
}

// scan adds luns to a session, or all that the target has if there are none.
func (d Driver) scan(ctx context.Context, s Session, luns []uint64) error {
	path := filepath.Join(d.class("scsi_host", s.Name).Path, "scan")
	if len(luns) == 0 {
		return d.Store(ctx, path, "0 0 -")
	}
	for _, n := range luns {
		if err := d.Store(ctx, path, fmt.Sprintf("0 0 %d", n)); err != nil {
			return err
		}
	}
	return nil
}

// Rescan has a running session pick up added, removed and grown LUNs. A removed one whose disk is in use stays.
func (d Driver) Rescan(ctx context.Context, s Session) (err error) {
	_, dirs := d.units(s)
	disks, _ := d.Disks(s)
	for _, disk := range disks {
		unit := dirs[disk.Number]
		if disk.Offline {
			_ = unit.Write("state", Running+"\n") // it needs the line end; a failure shows in the disk's Problem
		}
		failure := unit.Write("rescan", "1")
		now, ok := d.readDisk(disk.Number, unit)
		if failure == nil && ok && now.Size == 0 { // it has no capacity to read
			var claims blockdev.Claims
			failure = claims.Add(d.Block(disk.Device))
			claims.Release()
			if failure == nil {
				failure = unit.Write("delete", "1")
			}
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("LUN %d has gone or cannot be read: %w", disk.Number, failure))
		}
	}
	var luns []uint64
	if s.Ours() {
		luns = s.record.LUNs
	}
	return errors.Join(err, d.scan(ctx, s, luns))
}
