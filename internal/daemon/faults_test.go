package daemon

import (
	"sync/atomic"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

func (h *harness) level() health.Level {
	return health.Diagnose(health.Input{Root: h.root, Sessions: []backend.Attachment{h.checked()}}).Level
}

// writeAndClose leaves a write in a disk's cache, and its export unused.
func (h *harness) writeAndClose(d backend.Disk) {
	export := h.connect(d)
	export.write(make([]byte, 512))
	const disconnect = 2
	export.request(disconnect, 0)
	export.wantNoReply()
}

func countFlushes(n *atomic.Int64) target.Config {
	const srpCmd, cdbOffset = 0x02, 32
	return target.Config{Intercept: func(_ *target.Channel, iu []byte) bool {
		if iu[0] == srpCmd && scsi.Opcode(iu[cdbOffset]) == scsi.OpSyncCache10 {
			n.Add(1)
		}
		return false
	}}
}

func TestALUNThatRefusesCommandsHasFailed(t *testing.T) {
	const hardwareError, needsAPerson, unitFailure = 4, 0x0403, 0x3e01
	h := newHarness(t)
	array := h.newArray(1, target.Config{})
	a := h.login(array.address)
	for sense, want := range map[scsi.Sense]backend.Fault{
		{Key: scsi.NotReady, Code: needsAPerson}:        backend.FaultRefusing,
		{Key: hardwareError, Code: unitFailure}:         backend.FaultRefusing,
		{Key: scsi.NotReady, Code: scsi.BecomingReady}:  "",
		{Key: scsi.NotReady, Code: scsi.ALUATransition}: "",
		{Key: scsi.NotReady, Code: scsi.ALUAStandby}:    "",
	} {
		array.disk(0).Refuse(&sense)
		check.Equal(t, h.checked().Disks[0].Fault, want)
		check.Equal(t, h.level() == health.Failed, want != "")
		array.disk(0).Refuse(nil)
		check.Equal(t, h.checked().Disks[0].Problem, "")
	}

	array.disk(0).Refuse(&scsi.Sense{Key: hardwareError, Code: unitFailure})
	a, err := h.backend().Rescan(h.context(), a)
	check.ErrorHas(t, err, "HARDWARE ERROR")
	check.Equal(t, len(a.Disks), 1)
	check.NoError(t, h.backend().Logout(h.context(), a, false)) // nothing was written
}

func TestALUNThatItsPortCannotReachHasNotGone(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(1, target.Config{})
	array.cfg.Controllers[0].Services[0].PortGroup = 1
	a := h.login(h.addPort(array))
	array.disk(0).ShowUnreachable()
	array.disk(0).SetAccess(1, scsi.AccessUnavailable)
	d := h.checked().Disks[0]
	check.Equal(t, d.Fault, "")
	check.Equal(t, d.Access, backend.AccessUnavailable)
	h.prune(a.Name, 0)
	check.Equal(t, len(h.sessions()[0].Disks), 1)
}

func TestLogoutFlushesALUNThatWasProtectedAfterAWrite(t *testing.T) {
	h := newHarness(t)
	var flushes atomic.Int64
	array := h.newArray(2, countFlushes(&flushes))
	a := h.login(array.address)
	h.writeAndClose(a.Disks[0])
	array.disk(0).SetProtected(true)
	array.disk(1).SetProtected(true)
	a, err := h.backend().Rescan(h.context(), a)
	check.NoError(t, err)
	flushes.Store(0)
	check.NoError(t, h.backend().Logout(h.context(), a, false))
	check.Equal(t, flushes.Load(), 1)
}

func TestADiskThatHasLostAWriteHasFailed(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(2, target.Config{})
	a := h.login(array.address)
	h.writeAndClose(a.Disks[0])
	for lun := range 2 {
		array.disk(lun).Refuse(&scsi.Sense{Key: scsi.UnitAttention, Code: scsi.PowerOn})
		h.checked()
		array.disk(lun).Refuse(nil)
	}
	want := []backend.Fault{backend.FaultWriteLost, ""}
	check.DeepEqual(t, faultsOf(h.checked()), want)
	check.Equal(t, h.level(), health.Failed)
	a, err := h.backend().Rescan(h.context(), a)
	check.NoError(t, err)
	check.DeepEqual(t, faultsOf(a), want)
	check.ErrorHas(t, h.backend().Logout(h.context(), a, false), "lost an earlier write")
}
