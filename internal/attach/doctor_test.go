package attach_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/doctor/identity"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/mad"
)

func caseOf(t *testing.T, name, text string) doctor.Case {
	return doctor.Case{Name: name, Addresses: []string{text}, Paths: parse(t, text)}
}

func examine(t *testing.T, h *attach.Host, text string, login bool) doctor.Checkup {
	return doctor.Run(t.Context(), h, doctor.Exam{Cases: []doctor.Case{caseOf(t, "", text)}, Login: login})[0]
}

func wantLast(t *testing.T, c doctor.Checkup, name doctor.StepName, kind errcode.Code, parts ...string) {
	t.Helper()
	last := c.Steps[len(c.Steps)-1]
	check.That(t, last.Name == name && last.Verdict == doctor.Broken, "got %+v, want it to fail at %s", c, name)
	wantFailure(t, c.Err(), kind, parts...)
}

// wantSteps checks that a checkup has no failure, and that its lines have parts.
func wantSteps(t *testing.T, c doctor.Checkup, parts ...string) {
	t.Helper()
	check.NoError(t, c.Err())
	var text string
	for _, s := range c.Steps {
		text += fmt.Sprintln(s.Name, s.Verdict, s.Detail)
	}
	for _, part := range parts {
		check.That(t, strings.Contains(text, part), "%q is missing from:\n%s", part, text)
	}
}

func TestDoctorLogsInThroughTheKernelOnlyIfAsked(t *testing.T) {
	for _, text := range []string{controller, stated} {
		run(t, func(t *testing.T, m *machine) {
			m.setPort(t, 2, "state 1: DOWN")
			c := examine(t, m.host(t), text, false)
			var names []doctor.StepName
			for _, s := range c.Steps {
				names = append(names, s.Name)
			}
			check.Equal(t, fmt.Sprint(names), "[modules link SM P_Key path MTU DM rules login LUNs multipath]")
			wantSteps(t, c, "link ok mlx5_0:1 is up; mlx5_0:2 is down", "SM ok LID 1 answers", "P_Key ok mlx5_0:1 has ffff", "path ok mlx5_0:1 reaches LID 3", "login skipped")
			check.Equal(t, len(m.Lines())+len(m.Modules()), 0)

			wantSteps(t, examine(t, m.host(t), text, true), "ib_srp is loaded", "login ok", "has disks at LUN 1")
			attached, _ := m.host(t).Attached(t.Context())
			check.That(t, len(m.Lines()) == 1 && len(attached) == 0, "got %v after %v", attached, m.Lines())

			m.login(t, text, resolve.Options{})
			wantSteps(t, examine(t, m.host(t), text, true), "login ok attached as host0", "LUN 1 is /dev/sda")
			attached, _ = m.host(t).Attached(t.Context())
			check.That(t, len(m.Lines()) == 2 && len(attached) == 1, "got %v after %v", attached, m.Lines())
		}, left)
	}
}

func TestDoctorStopsAtTheFirstFailure(t *testing.T) {
	port := func(items ...string) func(*testing.T, *machine) {
		return func(t *testing.T, m *machine) { m.setPort(t, 1, items...) }
	}
	silence := func(lid mad.LID) func(*testing.T, *machine) {
		return func(_ *testing.T, m *machine) {
			m.SetFilter(func(from, _ mad.LID, _ *ib.MAD) bool { return from == lid })
		}
	}
	for _, tc := range []struct {
		fault func(*testing.T, *machine)
		text  string
		step  doctor.StepName
		kind  errcode.Code
		want  string
	}{
		{func(t *testing.T, m *machine) {
			check.NoError(t, m.Put("", "proc/sys/kernel/osrelease 6.1", "lib/modules/6.1/modules.dep kernel/ib_srpt.ko.xz:"))
		}, stated, doctor.StepModules, errcode.Failed, "6.1 has no module ib_srp"},
		{port("state 1: DOWN"), stated, doctor.StepLink, errcode.Failed, "cable"},
		{port("state 2: INIT"), stated, doctor.StepSM, errcode.Failed, "Start a subnet manager"},
		{silence(1), controller, doctor.StepSM, errcode.TimedOut, "sminfo"},
		{port(), stated + ",pkey=8005", doctor.StepPKey, errcode.NotFound, "partition 8005: mlx5_0:1 has ffff"},
		{port("pkeys/1 0x8005"), stated + ",pkey=8005", doctor.StepPath, errcode.TimedOut, "no path to the target in partition 8005"},
		{silence(left.LID), controller, doctor.StepDM, errcode.TimedOut, "check the software behind it"},
		{port(), "0000000000000b00", doctor.StepDM, errcode.NotFound, "no controller"},
	} {
		run(t, func(t *testing.T, m *machine) {
			tc.fault(t, m)
			wantLast(t, examine(t, m.host(t, onePort), tc.text, false), tc.step, tc.kind, tc.want)
		}, left)
	}
}

// Topspin's initiator ID is the same from each port of an adapter, whatever the extension.
func TestDoctorEvictsNoSessionOfAnotherPort(t *testing.T) {
	run(t, func(t *testing.T, m *machine) {
		const topspin = "id_ext=0000000000000001,ioc_guid=0005ad0000aa0007,dgid=fe800000000000000000000000000033,pkey=ffff,service_id=0000000000000066"
		check.NoError(t, m.Store(t.Context(), "srp-mlx5_0-2/add_target", topspin))
		wantSteps(t, examine(t, m.host(t, onePort), topspin, true), "login skipped host0 on mlx5_0:2", "may have the same IDs")
		check.Equal(t, len(m.Lines()), 1)
	}, left)
}

func TestDoctorAndTheRules(t *testing.T) {
	run(t, func(t *testing.T, m *machine) {
		rules := filepath.Join(t.TempDir(), "rules")
		check.NoError(t, os.WriteFile(rules, []byte("d ioc_guid=a00\na id_ext=b01,queue_size=7\n"), 0o600))
		checkups := doctor.Run(t.Context(), m.host(t, onePort, "rules="+rules), doctor.Exam{Machine: true, Login: true, Cases: []doctor.Case{
			caseOf(t, "scratch", controller), caseOf(t, "home", "0000000000000b00"),
		}})
		wantSteps(t, checkups[0], "DM ok a scan finds 2 paths", "they allow 1 of the 2")
		wantLast(t, checkups[1], doctor.StepRules, errcode.NotFound, rules+":1 denies it")
		wantSteps(t, checkups[2], "rules ok", "login ok")
		check.That(t, len(m.Lines()) == 1 && strings.Contains(m.Lines()[0], ",queue_size=7"), "got %v", m.Lines())
		wantSteps(t, examine(t, m.host(t, onePort, "rules="+rules), controller, true), "but login does not", "login ok")
	}, left, other)
}

func TestProbeOnlyLooks(t *testing.T) {
	var mu sync.Mutex
	var opcodes []scsi.Opcode
	a := serve(t, target.Config{Intercept: func(ch *target.Channel, iu []byte) bool {
		mu.Lock()
		defer mu.Unlock()
		if cmd := new(srp.Cmd); ch.Login.Multichannel && cmd.Parse(iu) == nil {
			opcodes = append(opcodes, cmd.CDB.Opcode())
		}
		return false
	}}, 512, 512)
	live, err := a.open(t) // doctor cannot see it, like that of another machine
	check.NoError(t, err)
	wantSteps(t, examine(t, a.host(t), a.address, false), "admits initiator "+live.Attachment().Initiator, "has disks at LUN 0 1")
	_, err = live.Disks[0].ReadAt(make([]byte, 512), 0)
	check.NoError(t, err)
	mu.Lock()
	defer mu.Unlock()
	check.DeepEqual(t, slices.Compact(slices.Sorted(slices.Values(opcodes))), []scsi.Opcode{scsi.OpInquiry, scsi.OpReportLUNs})
}

func TestProbeConvictsTheMTUOnlyIfSmallRepliesArrive(t *testing.T) {
	for limit, step := range map[int64]doctor.StepName{1024: doctor.StepMTU, 0: doctor.StepLUNs} {
		a := serve(t, target.Config{Intercept: func(ch *target.Channel, iu []byte) bool {
			var cmd srp.Cmd
			if cmd.Parse(iu) != nil || cmd.DataLen() <= limit {
				return false
			}
			ch.Abort(connection.ErrTimeout)
			return true
		}}, 512)
		wantLast(t, examine(t, a.host(t), a.address, false), step, errcode.Failed, "--set path.mtu=1024")
	}
}

func TestIdentitiesOfTheKernelsPorts(t *testing.T) {
	run(t, func(t *testing.T, m *machine) {
		m.setPort(t, 1, "link_layer Ethernet")
		m.setPort(t, 2, "state 1: DOWN")
		ids, _ := identity.Local(m.host(t, "via=mlx5_0", "initiator_ext=7"), resolve.Options{})
		check.DeepEqual(t, spellings(ids[0]), []string{"LIO 0x00000000000000070000000000000011"})
		check.Equal(t, len(ids[1].Names), 4)

		ids, _ = identity.Local(m.host(t, "via=mlx5_0:2", "initiator_ext=target-guid"), resolve.Options{})
		check.DeepEqual(t, spellings(ids[0]), []string{"LIO 0000:0000:0000:0012", "SCST fe80:0000:0000:0000:0000:0000:0000:0012"})

		_, failures := identity.Local(m.host(t, onePort, "initiator_guid=99"), resolve.Options{})
		wantFailure(t, failures[0], errcode.BadInput, "cannot log in with the GUID")

		topspin := parse(t, "id_ext=1,ioc_guid=0005ad0000aa0007,dgid=fe80::1,service_id=66,initiator_ext=7")
		m.setPort(t, 2)
		ids, _ = identity.For(t.Context(), m.host(t), topspin, resolve.Options{}, backend.Auto)
		check.Equal(t, ids[0].Initiator.String(), "00000000000000000000000000000010")
	})
}
