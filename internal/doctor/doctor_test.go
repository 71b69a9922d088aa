package doctor_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/doctor/identity"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/mad"
)

func TestDoctorLogsInThroughTheKernelOnlyIfAsked(t *testing.T) {
	for _, text := range []string{fakehost.Controller, fakehost.Stated} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			m.SetPort(t, 2, "state 1: DOWN")
			c := fakehost.Examine(t, m.Host(t), text, false)
			var names []doctor.StepName
			for _, s := range c.Steps {
				names = append(names, s.Name)
			}
			check.Equal(t, fmt.Sprint(names), "[modules link SM P_Key path MTU DM rules login LUNs multipath]")
			fakehost.WantSteps(t, c, "link ok mlx5_0:1 is up; mlx5_0:2 is down", "SM ok LID 1 answers",
				"P_Key ok mlx5_0:1 has ffff", "path ok mlx5_0:1 reaches LID 3", "login skipped")
			check.Equal(t, len(m.Lines())+len(m.Modules()), 0)

			fakehost.WantSteps(t, fakehost.Examine(t, m.Host(t), text, true), "ib_srp is loaded", "login ok",
				"has disks at LUN 1")
			attached, _ := m.Host(t).Attached(t.Context())
			check.That(t, len(m.Lines()) == 1 && len(attached) == 0, "got %v after %v", attached, m.Lines())

			m.Login(t, text, resolve.Options{})
			fakehost.WantSteps(t, fakehost.Examine(t, m.Host(t), text, true), "login ok attached as host0", "LUN 1 is /dev/sda")
			attached, _ = m.Host(t).Attached(t.Context())
			check.That(t, len(m.Lines()) == 2 && len(attached) == 1, "got %v after %v", attached, m.Lines())
		}, fakehost.Left)
	}
}

func TestDoctorStopsAtTheFirstFailure(t *testing.T) {
	port := func(items ...string) func(*testing.T, *fakehost.Machine) {
		return func(t *testing.T, m *fakehost.Machine) { m.SetPort(t, 1, items...) }
	}
	silence := func(lid mad.LID) func(*testing.T, *fakehost.Machine) {
		return func(_ *testing.T, m *fakehost.Machine) {
			m.SetFilter(func(from, _ mad.LID, _ *ib.MAD) bool { return from == lid })
		}
	}
	for _, tc := range []struct {
		fault func(*testing.T, *fakehost.Machine)
		text  string
		step  doctor.StepName
		kind  errcode.Code
		want  string
	}{
		{func(t *testing.T, m *fakehost.Machine) {
			check.NoError(t, m.Put("", "proc/sys/kernel/osrelease 6.1", "lib/modules/6.1/modules.dep kernel/ib_srpt.ko.xz:"))
		}, fakehost.Stated, doctor.StepModules, errcode.Failed, "6.1 has no module ib_srp"},
		{port("state 1: DOWN"), fakehost.Stated, doctor.StepLink, errcode.Failed, "cable"},
		{port("state 2: INIT"), fakehost.Stated, doctor.StepSM, errcode.Failed, "Start a subnet manager"},
		{silence(1), fakehost.Controller, doctor.StepSM, errcode.TimedOut, "sminfo"},
		{port(), fakehost.Stated + ",pkey=8005", doctor.StepPKey, errcode.NotFound, "partition 8005: mlx5_0:1 has ffff"},
		{
			port("pkeys/1 0x8005"), fakehost.Stated + ",pkey=8005", doctor.StepPath, errcode.TimedOut,
			"no path to the target in partition 8005",
		},
		{
			silence(fakehost.Left.LID), fakehost.Controller, doctor.StepDM, errcode.TimedOut,
			"check the target software on that host",
		},
		{port(), "0000000000000b00", doctor.StepDM, errcode.NotFound, "no controller"},
	} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			tc.fault(t, m)
			fakehost.WantLast(t, fakehost.Examine(t, m.Host(t, fakehost.OnePort), tc.text, false), tc.step, tc.kind, tc.want)
		}, fakehost.Left)
	}
}

// Topspin's initiator ID is the same from each port of an adapter, whatever the extension.
func TestDoctorEvictsNoSessionOfAnotherPort(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		const topspin = "id_ext=0000000000000001,ioc_guid=0005ad0000aa0007," +
			"dgid=fe800000000000000000000000000033,pkey=ffff,service_id=0000000000000066"
		check.NoError(t, m.Store(t.Context(), "srp-mlx5_0-2/add_target", topspin))
		fakehost.WantSteps(t, fakehost.Examine(t, m.Host(t, fakehost.OnePort), topspin, true),
			"login skipped host0 on mlx5_0:2", "may have the same IDs")
		check.Equal(t, len(m.Lines()), 1)
	}, fakehost.Left)
}

func TestDoctorAndTheRules(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		rules := filepath.Join(t.TempDir(), "rules")
		check.NoError(t, os.WriteFile(rules, []byte("d ioc_guid=a00\na id_ext=b01,queue_size=7\n"), 0o600))
		checkups := doctor.Run(t.Context(), m.Host(t, fakehost.OnePort, "rules="+rules),
			doctor.Exam{Local: true, Login: true, Cases: []doctor.Case{
				fakehost.CaseOf(t, "scratch", fakehost.Controller), fakehost.CaseOf(t, "home", "0000000000000b00"),
			}})
		fakehost.WantSteps(t, checkups[0], "DM ok a scan finds 2 paths", "the rules allow 1 of the 2")
		fakehost.WantLast(t, checkups[1], doctor.StepRules, errcode.NotFound, rules+":1 denies it")
		fakehost.WantSteps(t, checkups[2], "rules ok", "login ok")
		check.That(t, len(m.Lines()) == 1 && strings.Contains(m.Lines()[0], ",queue_size=7"), "got %v", m.Lines())
		fakehost.WantSteps(t, fakehost.Examine(t, m.Host(t, fakehost.OnePort, "rules="+rules), fakehost.Controller, true),
			"but login does not", "login ok")
	}, fakehost.Left, fakehost.Other)
}

func TestProbeOnlyLooks(t *testing.T) {
	var mu sync.Mutex
	var opcodes []scsi.Opcode
	a := fakehost.Serve(t, target.Config{Intercept: func(ch *target.Channel, iu []byte) bool {
		mu.Lock()
		defer mu.Unlock()
		if cmd := new(srp.Cmd); ch.Login.Multichannel && cmd.Parse(iu) == nil {
			opcodes = append(opcodes, cmd.CDB.Opcode())
		}
		return false
	}}, 512, 512)
	live, err := a.Open(t) // doctor cannot see it, like that of another machine
	check.NoError(t, err)
	fakehost.WantSteps(t, fakehost.Examine(t, a.Host(t), a.Address, false),
		"admits initiator "+live.Attachment().Initiator, "has disks at LUN 0 1")
	_, err = live.Disks[0].ReadAt(make([]byte, 512), 0)
	check.NoError(t, err)
	mu.Lock()
	defer mu.Unlock()
	check.DeepEqual(t, slices.Compact(slices.Sorted(slices.Values(opcodes))),
		[]scsi.Opcode{scsi.OpInquiry, scsi.OpReportLUNs})
}

func TestProbeConvictsTheMTUOnlyIfSmallRepliesArrive(t *testing.T) {
	for limit, step := range map[int64]doctor.StepName{1024: doctor.StepMTU, 0: doctor.StepLUNs} {
		a := fakehost.Serve(t, target.Config{Intercept: func(ch *target.Channel, iu []byte) bool {
			var cmd srp.Cmd
			if cmd.Parse(iu) != nil || cmd.DataLen() <= limit {
				return false
			}
			ch.Abort(connection.ErrTimeout)
			return true
		}}, 512)
		fakehost.WantLast(t, fakehost.Examine(t, a.Host(t), a.Address, false), step, errcode.Failed, "--set path.mtu=1024")
	}
}

func TestIdentitiesOfTheKernelsPorts(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.SetPort(t, 1, "link_layer Ethernet")
		m.SetPort(t, 2, "state 1: DOWN")
		ids, _ := identity.Local(m.Host(t, "via=mlx5_0", "initiator_ext=7"), resolve.Options{}, backend.Auto)
		check.DeepEqual(t, fakehost.Spellings(ids[0]), []string{"LIO 0x00000000000000070000000000000011"})
		check.Equal(t, len(ids[1].Names), 4)

		ids, _ = identity.Local(m.Host(t, "via=mlx5_0:2", "initiator_ext=target-guid"), resolve.Options{}, backend.Auto)
		check.DeepEqual(t, fakehost.Spellings(ids[0]),
			[]string{"LIO 0000:0000:0000:0012", "SCST fe80:0000:0000:0000:0000:0000:0000:0012"})

		_, failures := identity.Local(m.Host(t, fakehost.OnePort, "initiator_guid=99"), resolve.Options{}, backend.Auto)
		fakehost.WantFailure(t, failures[0], errcode.BadInput, "cannot log in with the GUID")

		topspin := fakehost.Parse(t, "id_ext=1,ioc_guid=0005ad0000aa0007,dgid=fe80::1,service_id=66,initiator_ext=7")
		m.SetPort(t, 2)
		ids, _ = identity.For(t.Context(), m.Host(t), topspin, resolve.Options{}, backend.Auto)
		check.Equal(t, ids[0].Initiator.String(), "00000000000000000000000000000010")
	})
}
