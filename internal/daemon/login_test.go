package daemon

import (
	"fmt"
	"os"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

func lunsOf(a backend.Attachment) (luns []uint64) {
	for _, d := range a.Disks {
		luns = append(luns, d.Number)
	}
	return luns
}

func TestASessionOutlivesItsDaemon(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(1, target.Config{})
	a := h.login(array.address)
	data := testbed.Random(4096)
	h.connect(a.Disks[0]).write(data)
	check.DeepEqual(t, array.contents()[:len(data)], data)

	h.stop()
	check.Equal(t, h.sessions()[0].State, backend.Stopped)

	h.start()
	check.DeepEqual(t, h.connect(a.Disks[0]).read(len(data)), data)
	check.Equal(t, h.sessions()[0].State, backend.Running)
}

func TestLogoutRefusesAnExportInUse(t *testing.T) {
	h := newHarness(t)
	a := h.login(h.newArray(1, target.Config{}).address)
	h.connect(a.Disks[0]).read(512)
	check.ErrorHas(t, h.client.Logout(h.context(), a.Name, false), fmt.Sprintf("by a client, process %d (", os.Getpid()))

	check.NoError(t, h.client.Logout(h.context(), a.Name, true))
	check.Equal(t, len(h.sessions()), 0)
	check.Equal(t, h.dir.HasSessions(), false)
}

func TestARepeatedLoginAddsLUNsAndAddresses(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(3, target.Config{})
	h.login(array.address, 0)
	again := h.login(h.addPort(array), 2)
	check.Equal(t, again.Reused, true)
	check.Equal(t, len(again.Paths), 2)
	check.DeepEqual(t, lunsOf(again), []uint64{2})

	h.stop()
	recorded := h.sessions()[0]
	check.Equal(t, len(recorded.Paths), 2)
	check.DeepEqual(t, lunsOf(recorded), []uint64{0, 2})
}

func TestAFailedLoginChangesNothing(t *testing.T) {
	for name, first := range map[string][]uint64{"one LUN wanted": {0}, "all LUNs wanted": nil} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			array := h.newArray(1, target.Config{})
			a := h.login(array.address, first...)
			before := h.record(a.Name)

			attached, failures := h.tryLogin(h.addPort(array), 7)
			check.Equal(t, len(attached), 0)
			check.ErrorHas(t, failures[0], "no disk at LUN 7")
			check.Equal(t, h.record(a.Name), before)

			// A rescan records what the session has in memory.
			_, err := h.client.Rescan(h.context(), a.Name, nil)
			check.NoError(t, err)
			check.Equal(t, h.record(a.Name), before)
		})
	}
}

// up repeats its login until every disk is there.
func TestARepeatedLoginTriesALUNThatWasLeftOut(t *testing.T) {
	for name, luns := range map[string][]uint64{"LUNs stated": {0, 1}, "all LUNs wanted": nil} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			array := h.newArray(2, target.Config{})
			array.cfg.Controllers[0].Services[0].Disks[1].SetAccess(1, scsi.AccessStandby)
			array.cfg.Controllers[0].Services[0].PortGroup = 1
			address := h.addPort(array)
			for attempt := range 3 {
				if attempt == 2 {
					h.stop()
					h.start()
					_, err := h.client.Settle(h.context(), h.sessions()[0].Name)
					check.NoError(t, err)
				}
				attached, failures := h.tryLogin(address, luns...)
				check.DeepEqual(t, lunsOf(attached[0]), []uint64{0})
				check.That(t, len(failures) == 1, "got the failures %v", failures)
				check.ErrorHas(t, failures[0], "standby")
			}

			array.cfg.Controllers[0].Services[0].Disks[1].SetAccess(1, scsi.AccessOptimized)
			check.DeepEqual(t, lunsOf(h.login(address, luns...)), []uint64{0, 1})
		})
	}
}

// As after a first login, a rescan then finds the missing LUN once the target has it.
func TestALoginThatSucceedsInPartWantsAllItsLUNs(t *testing.T) {
	h := newHarness(t)
	array := h.newArray(2, target.Config{})
	h.login(array.address, 0)
	attached, failures := h.tryLogin(array.address, 1, 7)
	check.DeepEqual(t, lunsOf(attached[0]), []uint64{1})
	check.ErrorHas(t, failures[0], "no disk at LUN 7")

	records, err := h.dir.Records()
	check.NoError(t, err)
	check.DeepEqual(t, records[0].Nexus.LUNs, []uint64{0, 1, 7})
}
