package daemon

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

func (a *array) disk(lun int) *target.Disk { return a.cfg.Controllers[0].Services[0].Disks[lun] }

func (h *harness) backend() *client.Backend {
	return client.NewBackend(h.client, ibsrp.Driver{Root: h.root}, zerolog.Nop())
}

// checked returns the only session, after a check.
func (h *harness) checked() backend.Attachment {
	h.t.Helper()
	attached, err := h.client.Checked(client.WithRecentProbes(h.context()))
	check.NoError(h.t, err)
	return attached[0]
}

// follow restarts the daemon, as one that follows its LUNs all the time.
func (h *harness) follow() {
	h.stop()
	h.followPeriod = 5 * time.Millisecond
	h.start()
}

// awaitDisks returns the only session once it is as wanted. It asks for no check.
func (h *harness) awaitDisks(what string, wanted func(backend.Attachment) bool) backend.Attachment {
	h.t.Helper()
	for deadline := time.Now().Add(waitLimit); ; time.Sleep(time.Millisecond) {
		a := h.sessions()[0]
		if wanted(a) {
			return a
		}
		check.That(h.t, time.Now().Before(deadline), "gave up waiting for %s: %+v", what, a.Disks)
	}
}

func faultsOf(a backend.Attachment) (faults []backend.Fault) {
	for _, d := range a.Disks {
		faults = append(faults, d.Fault)
	}
	return faults
}

func TestACheckFindsFaultsWhileNoIORuns(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(4, target.Config{})
	h.login(array.address)
	array.disk(1).SetMapped(false)
	array.disk(2).Resize(512)
	array.disk(3).Rename()
	want := []backend.Fault{"", backend.FaultGone, backend.FaultShrunk, backend.FaultChanged}
	check.DeepEqual(t, faultsOf(h.checked()), want)
	check.DeepEqual(t, faultsOf(h.checked()), want)

	array.disk(1).SetMapped(true)
	back := h.checked().Disks[1]
	check.Equal(t, back.Problem, "")
	h.connect(back).read(512)
	h.stop()
	check.Equal(t, strings.Count(h.log.String(), "the disk does not work"), 3)
	check.Equal(t, strings.Count(h.log.String(), "the disk works again"), 1)
}

func TestACheckEndsAlthoughTheTargetIsSilent(t *testing.T) {
	h := newHarness(t)
	silence := make(chan struct{})
	h.login(h.newArray(1, target.Config{Intercept: func(*target.Channel, []byte) bool {
		select {
		case <-silence:
			return true
		default:
			return false
		}
	}}).address)
	close(silence)
	check.Equal(t, h.checked().Disks[0].Problem, "")
}

func TestACheckReportsALUA(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(1, target.Config{})
	array.cfg.Controllers[0].Services[0].PortGroup = 1
	h.login(h.addPort(array))
	check.Equal(t, h.checked().Disks[0].Access, backend.AccessOptimized)
	array.disk(0).SetAccess(1, scsi.AccessNonOptimized)
	check.Equal(t, h.checked().Disks[0].Access, backend.AccessNonOptimized)
}

func TestIOIsCountedForThePathThatCarriedIt(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(2, target.Config{})
	service := &array.cfg.Controllers[0].Services[0]
	for _, group := range []uint16{1, 2} {
		port := *service
		port.PortGroup = group
		controller := array.cfg.Controllers[0]
		controller.Services = []target.Service{port}
		further := *array
		further.cfg.Controllers = []target.Controller{controller}
		h.login(h.addPort(&further))
	}
	export := h.connect(h.sessions()[0].Disks[0])
	export.write(make([]byte, 1024))
	array.disk(0).SetAccess(1, scsi.AccessStandby)
	export.read(4096)

	disks := h.sessions()[0].Disks
	old, now := disks[0].IO[0], disks[0].IO[1]
	check.That(t, old.Writes == 1 && old.WriteBytes == 1024 && old.WriteTime > 0 && old.Reads == 0, "%+v", old)
	check.That(t, now.Reads == 1 && now.ReadBytes == 4096 && now.ReadTime > 0 && now.Writes == 0, "%+v", now)
	check.DeepEqual(t, disks[1].IO, make([]backend.IO, 2))
}

func TestTheDaemonFollowsItsLUNs(t *testing.T) {
	const unwanted, added, swapped = 1, 2, 3
	h := newHarness(t)
	array := h.newArray(4, target.Config{})
	array.disk(0).Resize(512)
	array.disk(added).SetMapped(false)
	h.tryLogin(array.address, 0, added, swapped)
	h.follow()

	array.disk(swapped).Rename()
	array.disk(added).SetMapped(true)
	array.disk(0).Resize(4096)
	array.disk(0).SetProtected(true)
	a := h.awaitDisks("the changes", func(a backend.Attachment) bool {
		return len(a.Disks) == 3 && a.Disks[0].Size == 4096 && a.Disks[0].ReadOnly && a.Disks[2].Problem != ""
	})
	check.Equal(t, slices.Contains(lunsOf(a), unwanted), false)
	export := h.connect(a.Disks[0])
	export.read(4096)

	array.disk(0).SetProtected(false)
	a = h.awaitDisks("a writable disk", func(a backend.Attachment) bool { return !a.Disks[0].ReadOnly })
	export.write(make([]byte, 4096))
	check.Equal(t, a.Disks[2].Fault, backend.FaultChanged) // only a person may replace it
	h.stop()
	check.Equal(t, h.sessions()[0].Disks[0].Size, 4096)
	for _, text := range []string{"added a disk", "has grown", "is now write-protected", "no longer write-protected"} {
		check.That(t, strings.Count(h.log.String(), text) == 1, "want %q once in\n%s", text, h.log)
	}
}

func TestARescanChangesWriteProtectionButNotReadOnly(t *testing.T) {
	for _, readOnly := range []bool{false, true} {
		h := newHarness(t)
		array := h.newArray(1, target.Config{})
		array.disk(0).SetProtected(true)
		attached, _ := h.attach(array, resolve.Options{}, readOnly)
		check.Equal(t, attached[0].Disks[0].ReadOnly, true)
		for _, protected := range []bool{false, true} {
			array.disk(0).SetProtected(protected)
			a, err := h.backend().Rescan(h.context(), attached[0])
			check.NoError(t, err)
			check.Equal(t, a.Disks[0].ReadOnly, protected || readOnly)
		}
	}
}

func (h *harness) attach(a *array, o resolve.Options, readOnly bool) ([]backend.Attachment, []error) {
	parsed, err := config.ParseTarget(a.address)
	check.NoError(h.t, err)
	how := backend.AttachOptions{Frontend: backend.Socket, Socket: h.socket, ReadOnly: readOnly}
	return h.backend().Attach(h.context(), []config.Target{parsed}, o, how)
}

func TestARetiredLUNStaysOutUntilALoginNamesIt(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(3, target.Config{})
	array.disk(2).SetMapped(false)
	a, err := h.backend().Retire(h.context(), h.login(array.address), []uint64{1}, false)
	check.NoError(t, err)
	check.DeepEqual(t, lunsOf(a), []uint64{0})

	h.follow()
	array.disk(2).SetMapped(true)
	h.awaitDisks("LUN 2", func(a backend.Attachment) bool { return slices.Contains(lunsOf(a), 2) })
	_, err = h.backend().Rescan(h.context(), a)
	check.NoError(t, err)
	h.login(array.address)
	for _, luns := range [][]uint64{{0, 1}, {1}} {
		_, failures := h.attach(array, resolve.Options{LUNs: luns, Suppressed: resolve.Suppressed(h.root)}, false)
		check.That(t, len(failures) == 0, "the daemon's own login gives %v", failures)
	}
	check.DeepEqual(t, lunsOf(h.sessions()[0]), []uint64{0, 2})

	h.connect(h.login(array.address, 1).Disks[0]).read(512)
	check.That(t, !strings.Contains(h.record(a.Name), "retired"), "the record is\n%s", h.record(a.Name))
}

func TestASessionOutlivesItsLastLUN(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(1, target.Config{})
	_, err := h.backend().Retire(h.context(), h.login(array.address), []uint64{0}, false)
	check.NoError(t, err)
	h.stop()
	h.start()
	check.DeepEqual(t, h.sessions()[0].Retired, []uint64{0})
	emptied := h.login(array.address)
	check.That(t, len(emptied.Disks) == 0 && len(emptied.Retired) == 1, "got %+v", emptied)
	h.connect(h.login(array.address, 0).Disks[0]).read(512)
}

func TestRetireFlushesAndRefusesADiskInUse(t *testing.T) {
	const srpCmd, cdbOffset = 0x02, 32
	h := newHarness(t)
	flushes := make(chan struct{}, 8)
	a := h.login(h.newArray(2, target.Config{Intercept: func(_ *target.Channel, iu []byte) bool {
		if iu[0] == srpCmd && scsi.Opcode(iu[cdbOffset]) == scsi.OpSyncCache10 {
			flushes <- struct{}{}
		}
		return false
	}}).address)
	export := h.connect(a.Disks[0])
	export.read(512)
	a, err := h.backend().Retire(h.context(), a, []uint64{0, 1}, false)
	check.ErrorIs(t, err, blockdev.ErrHeld)
	check.DeepEqual(t, lunsOf(a), []uint64{0})
	check.DeepEqual(t, a.Retired, []uint64{1})
	check.Equal(t, len(flushes), 1)
	export.read(512)

	_, err = h.backend().Retire(h.context(), a, []uint64{0}, true)
	check.NoError(t, err)
	export.wantNoReply()
}

func TestALUNThatHasGoneBlocksNoRemoval(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(3, target.Config{})
	a := h.login(array.address)
	array.disk(1).SetMapped(false)
	a, err := h.backend().Retire(h.context(), a, []uint64{1}, false)
	check.NoError(t, err)
	check.DeepEqual(t, lunsOf(a), []uint64{0, 2})
	array.disk(2).SetMapped(false)
	check.NoError(t, h.client.Logout(h.context(), a.Name, false))
}

func TestLimitRemovesTheOtherDisksThatAreFree(t *testing.T) {
	h := newHarness(t)
	a := h.login(h.newArray(3, target.Config{}).address)
	h.connect(a.Disks[1]).read(512)
	_, err := h.backend().Limit(h.context(), a, []uint64{0})
	check.ErrorIs(t, err, blockdev.ErrHeld)
	check.That(t, !strings.Contains(errcode.Hint(err), "--"), "the advice is %q", errcode.Hint(err))
	a, err = h.backend().Rescan(h.context(), a)
	check.NoError(t, err)
	check.DeepEqual(t, lunsOf(a), []uint64{0, 1})

	_, err = h.backend().Limit(h.context(), a, nil)
	check.NoError(t, err)
	a, err = h.backend().Rescan(h.context(), a)
	check.NoError(t, err)
	check.DeepEqual(t, lunsOf(a), []uint64{0, 1, 2})
}

func TestADeletedSocketIsAFaultUntilItIsMadeAgain(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(1, target.Config{})
	a := h.login(array.address)
	early := h.connect(a.Disks[0])
	for _, repair := range []func(){
		func() { h.login(array.address) },
		func() { h.login(h.newArray(1, target.Config{}).address) },
		func() {
			_, err := h.backend().Rescan(h.context(), a)
			check.NoError(t, err)
		},
	} {
		check.NoError(t, os.Remove(h.socket))
		check.Equal(t, h.sessions()[0].Disks[0].Fault, backend.FaultExport)
		repair()
		check.Equal(t, h.sessions()[0].Disks[0].Problem, "")
		h.connect(a.Disks[0]).read(512)
		early.read(512)
	}

	check.NoError(t, os.Remove(h.socket))
	check.NoError(t, os.WriteFile(h.socket, nil, 0o600))
	check.Equal(t, h.sessions()[0].Disks[0].Fault, backend.FaultExport)
	attached, failures := h.tryLogin(array.address)
	check.Equal(t, len(attached), 0)
	check.ErrorHas(t, failures[0], "is not a socket")
}
