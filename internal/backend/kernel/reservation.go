package kernel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// PathsOf returns each of the sessions in all that has the disk d of a, with only that disk.
// A clone can have its WWID, so they must also have its controller and LUN, or be in its multipath map.
func (b *Backend) PathsOf(a backend.Attachment, d backend.Disk, all []backend.Attachment) (paths []backend.Attachment) {
	var mapped []string
	if m, ok := multipath.MapOn(b.driver.Block(d.Device)); ok {
		mapped = m.Paths()
	}
	for _, other := range all {
		i := slices.IndexFunc(other.Disks, func(o backend.Disk) bool {
			sameLUN := d.WWID != "" && o.WWID == d.WWID && other.IOCGUID == a.IOCGUID && o.Number == d.Number
			return o.Device == d.Device || sameLUN || slices.Contains(mapped, o.Device)
		})
		if other.Frontend == backend.Kernel && i >= 0 {
			other.Disks = other.Disks[i : i+1]
			paths = append(paths, other)
		}
	}
	return paths
}

// Reservation runs a request on a disk, whose paths come from [Backend.PathsOf].
// Like a check of the LUNs, it sends commands only on paths that have just answered.
func (b *Backend) Reservation(
	ctx context.Context, store reservation.Store, sessions []backend.Attachment, r reservation.Request,
) (reservation.Status, error) {
	for _, a := range sessions {
		if r.Action == reservation.Register && a.Channels > 1 && isSCST(a.Disks[0]) {
			err := fmt.Errorf("SCST lets only one channel use a registration, and %s has %d", a.Name, a.Channels)
			return reservation.Status{}, errcode.Wrap(errcode.Failed, err, "Log out, and in again with --set kernel.ch_count=1.")
		}
	}
	var denied atomic.Bool
	paths := fanout.Map(resolve.ParallelHosts, b.CheckPaths(ctx, sessions), func(a backend.Attachment) reservation.Path {
		path, err := b.reservable(ctx, a)
		if errors.Is(err, fs.ErrPermission) {
			denied.Store(true)
		}
		return path
	})
	if denied.Load() {
		err := fmt.Errorf("send commands to the disk: %w", fs.ErrPermission)
		return reservation.Status{}, errcode.Wrap(errcode.Failed, err, "Run it as root.")
	}
	disk := reservation.Disk{WWID: sessions[0].Disks[0].WWID, Paths: func() []reservation.Path { return paths }}
	return store.Run(ctx, disk, r)
}

func isSCST(d backend.Disk) bool {
	return d.Vendor == scsi.SCSTFileVendor || d.Vendor == scsi.SCSTBlockVendor
}

// reservable returns a session's path to its one disk. That is up only if the target still has the disk there.
// The error says why it could not be asked.
func (b *Backend) reservable(ctx context.Context, a backend.Attachment) (reservation.Path, error) {
	s, disk := SessionOf(a), ibsrp.Disk{Info: a.Disks[0].Info, Device: a.Disks[0].Device}
	path := reservation.Path{
		Name: a.Name, Address: fmt.Sprintf("%s from %s", cmp.Or(a.Address, a.IOCGUID.String()), a.Port), InUse: true,
		Unit: reservation.UnitOf(cmp.Or(a.Initiator, a.Name), uint64(a.IOCGUID), uint64(a.IDExt), disk.Number),
	}
	path.Send = func(ctx context.Context, cdb scsi.CDB, out []byte) (reservation.Reply, error) {
		c := ibsrp.Command{CDB: cdb, Len: max(len(out), int(cdb.AllocationLen())), Out: out != nil, Data: out}
		reply, err := b.driver.Do(ctx, s, disk, c)
		if errors.Is(err, ibsrp.ErrNotSent) {
			err = fmt.Errorf("%w: %w", reservation.ErrNotSent, err)
		}
		return reservation.Reply(reply), err
	}
	if a.State != backend.Running {
		return path, nil
	}
	disks, _ := b.driver.Disks(s)
	disks = slices.DeleteFunc(disks, func(d ibsrp.Disk) bool { return d.Device != disk.Device })
	survey, err := b.examine(ctx, s, disks)
	found, answered := survey.Findings[disk.Number]
	path.Up = answered && !found.Gone && !found.Swapped
	return path, err
}
