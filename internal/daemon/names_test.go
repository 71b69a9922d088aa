package daemon

import (
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// serveDisk starts a target that has one disk, and returns its address.
func (h *harness) serveDisk(o target.DiskOptions) (string, *target.Disk) {
	disk, _ := testbed.Disk(h.t, 64<<10, o)
	a := h.newArray(0, target.Config{})
	return h.addPort(a.twin(func(_ *target.Controller, s *target.Service) { s.Disks = []*target.Disk{disk} })), disk
}

// Linux prefers a name string, and the first release an NAA name.
func TestADiskKeepsTheNameThatTheFirstReleaseRecorded(t *testing.T) {
	const linux = "iqn.2001-04.example:disk"
	h := newHarness(t)
	address, disk := h.serveDisk(target.DiskOptions{BlockSize: 512, Designators: "\x03\x08\x00\x18" + linux})
	attached := h.login(address)
	check.Equal(t, attached.Disks[0].WWID, linux)
	check.Equal(t, attached.Disks[0].OtherWWID, disk.WWID())

	h.stop()
	h.start()
	restarted := h.sessions()[0].Disks[0]
	check.That(t, restarted.WWID == linux && restarted.OtherWWID == disk.WWID(), "got %+v", restarted)

	h.stop()
	released, err := h.dir.Record(attached.Name)
	check.NoError(t, err)
	check.Equal(t, released.Disks[0].WWID, disk.WWID()) // or that release would take it for another disk
	released.LinuxWWIDs = nil
	check.NoError(t, h.dir.Save(released))
	h.start()
	h.connect(attached.Disks[0]).write(testbed.Random(512))
	taken := h.login(address).Disks
	check.That(t, len(taken) == 1 && taken[0].WWID == disk.WWID() && taken[0].OtherWWID == linux && taken[0].Fault == "",
		"got %+v", taken)
}

func TestADiskReportsItsLayout(t *testing.T) {
	h := newHarness(t)
	address, _ := h.serveDisk(target.DiskOptions{BlockSize: 4096, Limits: scsi.BlockLimits{OptimalTransfer: 3}})
	check.Equal(t, h.login(address).Disks[0].Layout, backend.Layout{PhysicalBlockSize: 4096, OptimalTransfer: 3 * 4096})
}
