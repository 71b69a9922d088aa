package kernel_test

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// registrar is a kernel whose disks take registrations.
type registrar struct {
	*fakesys.Kernel
	generation uint32
	keys       map[string]scsi.ReservationKey // by device
}

func (r *registrar) Send(ctx context.Context, b ibsrp.Batch, lock *os.File) ([]ibsrp.Reply, error) {
	c, device := b.Commands[0], filepath.Base(b.Device)
	var list scsi.ReserveParameters
	switch {
	case c.CDB.Opcode() == scsi.OpReserveIn && c.CDB.ServiceAction() == scsi.ActionReadKeys:
		keys := scsi.RegisteredKeys{Generation: r.generation, Keys: slices.Collect(maps.Values(r.keys))}
		return []ibsrp.Reply{{Data: keys.Append(nil)}}, nil
	case c.CDB.Opcode() != scsi.OpReserveOut:
		return r.Kernel.Send(ctx, b, lock)
	case !c.Out || list.Parse(c.Data[:c.Len]) != nil,
		c.CDB.ServiceAction() == scsi.ActionRegister && list.Key != r.keys[device]:
		return []ibsrp.Reply{{Status: scsi.ReservationConflict}}, nil
	}
	r.keys[device] = list.ActionKey
	r.generation++
	return []ibsrp.Reply{{}}, nil
}

func TestRegisterReachesEachPathOfOneDisk(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.Map(2, fakesys.Unit{Size: mebibyte, Serial: 2})
		all, failures := h.Kernel.RescanAll(t.Context(), listed(t, h), false)
		check.Equal(t, len(failures), 0)
		_, err := h.OneDisk(all[:1], all, all[0].Name, nil)
		check.ErrorHas(t, err, "names 2 disks")
		_, err = h.OneDisk(all[:1], all, all[0].Name, []uint64{3})
		check.ErrorHas(t, err, "no such disk")
		paths, err := h.OneDisk(all, all, all[0].Disks[1].WWID, nil)
		check.NoError(t, err)

		r := &registrar{Kernel: m.Kernel, keys: make(map[string]scsi.ReservationKey)}
		b := kernel.New(h.Config, ibsrp.Driver{Root: h.Driver.Root, Kernel: r}, h.Ports, zerolog.Nop())
		register := func(paths []backend.Attachment) error {
			request := reservation.Request{Action: reservation.Register, Key: 7}
			_, err := b.Reservation(t.Context(), reservation.StoreIn(t.TempDir()), paths, request)
			return err
		}
		check.NoError(t, register(paths))
		check.DeepEqual(t, r.keys, map[string]scsi.ReservationKey{"sdac": 7, "sdbc": 7})

		clear(r.keys)
		m.Map(2, fakesys.Unit{Size: mebibyte, Serial: 3}) // another disk, which the kernel has not noticed
		check.ErrorHas(t, register(paths), "no path")
		paths[1].Channels, paths[1].Disks[0].Vendor = 2, scsi.SCSTBlockVendor
		check.ErrorHas(t, register(paths), "only one channel")
		check.Equal(t, len(r.keys), 0)
	})
}

func TestAnotherControllersDiskIsNoPath(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, _ *fakehost.Machine, h *attach.Host) {
		all := listed(t, h)
		all[1].IOCGUID++
		paths, err := h.OneDisk(all[:1], all, all[0].Disks[0].Device, nil)
		check.NoError(t, err)
		check.Equal(t, len(paths), 1)
		_, err = h.OneDisk(all, all, all[0].Disks[0].WWID, nil)
		check.ErrorHas(t, err, "names 2 disks")
	})
}

func TestADiskMayBeNamedWithoutItsDirectory(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		all := listed(t, h)
		first, second := all[0].Disks[0].Device, all[1].Disks[0].Device
		check.NoError(t, m.AddLayer("dm-0", "mpatha", "mpath-1", filepath.Base(first), filepath.Base(second)))
		check.NoError(t, os.MkdirAll(filepath.Join(h.Driver.Root, "dev/mapper"), 0o755))
		check.NoError(t, os.Symlink("../dm-0", filepath.Join(h.Driver.Root, "dev/mapper/mpatha")))
		withLUN := fmt.Sprint(all[0].Name, "/", all[0].Disks[0].Number)
		for _, name := range []string{"mpatha", " dm-0 ", filepath.Base(second), withLUN} {
			what, luns, err := h.ParseDisk(name, nil)
			check.NoError(t, err)
			chosen, err := h.Find(t.Context(), all, what)
			check.NoError(t, err)
			paths, err := h.OneDisk(chosen, all, what, luns)
			check.That(t, err == nil && len(paths) == 2, "%s gives %d paths and %v", name, len(paths), err)
		}
	})
}
