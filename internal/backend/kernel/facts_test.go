package kernel_test

import (
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

const (
	firstRemote = "sys/class/srp_remote_ports/port-0:1"
	firstUnit   = "sys/class/scsi_host/host0/device/target0:0:0/0:0:0:1"
)

// checked returns host0 after all checks.
func checked(t *testing.T, h *attach.Host) backend.Attachment {
	t.Helper()
	sessions := listed(t, h)[:1]
	h.Kernel.AddFacts(sessions)
	return h.Kernel.Check(t.Context(), sessions)[0]
}

func refusing(key scsi.SenseKey, code scsi.SenseCode) *fakesys.Unit {
	return &fakesys.Unit{Size: mebibyte, Refusal: scsi.Sense{Key: key, Code: code}}
}

func TestFaults(t *testing.T) {
	for name, tc := range map[string]struct {
		unit  *fakesys.Unit // nil is unmapped
		sysfs []string
		want  backend.Fault
	}{
		"sound":    {unit: &fakesys.DefaultUnit},
		"grown":    {unit: &fakesys.Unit{Size: 2 * mebibyte}},
		"unmapped": {want: backend.FaultGone},
		"shrunk":   {unit: &fakesys.Unit{Size: mebibyte / 2}, want: backend.FaultShrunk},
		"shrunk, and read again by the kernel": {
			&fakesys.Unit{Size: mebibyte / 2}, []string{"block/sda/size 1024"}, backend.FaultShrunk,
		},
		"swapped":                               {unit: &fakesys.Unit{Size: mebibyte, Serial: 1}, want: backend.FaultChanged},
		"swapped, and read again by the kernel": {&fakesys.DefaultUnit, []string{"wwid eui.1"}, backend.FaultChanged},
		"offline":                               {&fakesys.DefaultUnit, []string{"state offline"}, backend.FaultOffline},
		"not ready":                             {unit: refusing(scsi.NotReady, 0x0403), want: backend.FaultRefusing},
		"hardware error":                        {unit: refusing(scsi.HardwareError, 0x4400), want: backend.FaultRefusing},
		"not ready, on a standby port": {
			unit: refusing(scsi.NotReady, 0x0403), sysfs: []string{"access_state standby"},
		},
		"ALUA standby":    {unit: refusing(scsi.NotReady, scsi.ALUAStandby)},
		"ALUA transition": {unit: refusing(scsi.NotReady, scsi.ALUATransition)},
		"becoming ready":  {unit: refusing(scsi.NotReady, scsi.BecomingReady)},
		"exclusive access": {
			unit: &fakesys.Unit{Size: mebibyte, Reservation: scsi.ExclusiveAccess}, want: backend.FaultReserved,
		},
		"write exclusive": {
			unit: &fakesys.Unit{Size: mebibyte, Reservation: scsi.WriteExclusive}, want: backend.FaultReserved,
		},
		"write exclusive, of a read-only disk": {
			unit: &fakesys.Unit{Size: mebibyte, Reservation: scsi.WriteExclusive}, sysfs: []string{"block/sda/ro 1"},
		},
		"a reservation that admits this host": {
			unit: &fakesys.Unit{Size: mebibyte, Reservation: scsi.WriteExclusiveRegistrantsOnly, Registered: true},
		},
	} {
		t.Run(name, func(t *testing.T) {
			onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
				m.Unmap(1)
				if tc.unit != nil {
					m.Map(1, *tc.unit)
				}
				check.NoError(t, m.Put(firstUnit, tc.sysfs...))
				disk := checked(t, h).Disks[0]
				check.Equal(t, disk.Fault, tc.want)
				check.Equal(t, disk.Problem != "", tc.want != "")
			})
		})
	}
}

// SCST raises a unit attention for other hosts after each MODE SELECT that it does not reject.
func TestReservationProbeCannotSucceed(t *testing.T) {
	const modeSelect6, pageFormatAndSave, headerLen = 0x15, 0x11, 4
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.Map(1, fakesys.Unit{Size: mebibyte, Reservation: scsi.WriteExclusive, Registered: true})
		checked(t, h)
		probe := m.Batches()[1].Commands[0]
		check.Equal(t, probe.CDB[0], modeSelect6)
		check.Equal(t, probe.CDB[1]&pageFormatAndSave, 0)
		check.That(t, probe.Out && probe.Len > 0 && probe.Len < headerLen, "Linux's target would accept %+v", probe)
	})
}

func TestSysfsAloneShowsAnUnmappedLUN(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		check.NoError(t, m.Put(firstUnit, "block/sda/size 0"))
		sessions := listed(t, h)
		h.Kernel.AddFacts(sessions)
		check.Equal(t, sessions[0].Disks[0].Fault, backend.FaultGone)
		check.Equal(t, sessions[0].Disks[0].Size, mebibyte)

		check.NoError(t, m.Put(firstUnit, "access_state standby"))
		h.Kernel.AddFacts(sessions)
		check.Equal(t, sessions[0].Disks[0].Fault, "")
		check.Equal(t, sessions[0].Disks[0].Access, backend.AccessStandby)
		check.Equal(t, len(m.Batches()), 0)
	})
}

func TestCommandsCannotStartErrorHandling(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.SetPort(t, 1, "state 1: DOWN")
		m.SetPort(t, 2, "state 1: DOWN")
		checked(t, h)
		tend(t, h, time.Minute)
		check.Equal(t, len(m.Batches()), 0)

		m.SetPort(t, 1)
		m.SetPort(t, 2)
		check.NoError(t, m.Put(firstUnit, "timeout 30"))
		check.NoError(t, m.Put(firstRemote, "fast_io_fail_tmo 100"))
		checked(t, m.Host(t))
		check.Equal(t, m.Batches()[0].Timeout, 160*time.Second)
	})
}

func TestStalledSession(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.Say(time.Now(), "scsi host0: SRP abort called")
		check.Equal(t, checked(t, h).Trouble, "")
		check.NoError(t, m.Put("sys/class/block/sda", "stat 1 0 8 1 0 0 0 0 2 0 0"))
		check.That(t, checked(t, h).Trouble != "", "requests hang after a timeout, and it has no trouble")

		time.Sleep(time.Hour)
		check.Equal(t, checked(t, h).Trouble, "")
		m.Silent = true
		a := checked(t, h)
		check.That(t, a.Trouble != "" && strings.Contains(a.Unchecked, "not answered"), "got %+v", a)
	})
}

func TestCounters(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		const failure = "I/O error, dev sda, sector 0 op 0x0:(READ) flags 0x0 phys_seg 1 prio class 0"
		check.NoError(t, m.Put("sys/class/block/sda", "stat 1 2 3 4 5 6 7 8 0 10 11"))
		check.NoError(t, m.Put(firstUnit, "ioerr_cnt 0x7", "iotmo_cnt 0x2"))
		for _, line := range []string{failure, "sd 0:0:0:1: [sda] Attached SCSI disk", failure} {
			m.Say(time.Now(), line)
		}
		check.DeepEqual(t, checked(t, h).Disks[0].IO, []backend.IO{{
			Reads: 1, ReadBytes: 3 * 512, ReadTime: 4 * time.Millisecond,
			Writes: 5, WriteBytes: 7 * 512, WriteTime: 8 * time.Millisecond, Errors: 3,
		}})
	})
}

func TestRefusedReconnects(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		var lost time.Time
		say := func(lines ...string) {
			for _, line := range lines {
				m.Say(time.Now(), "scsi host0: "+line)
			}
		}
		say("ib_srp: DREQ received - connection closed", "ib_srp: reconnect succeeded")
		tend(t, h, time.Minute,
			func() {
				lost = time.Now()
				say("ib_srp: failed RECV status WR flushed (5) for CQE 1")
				check.NoError(t, m.Put(firstRemote, "state blocked"))
			},
			func() {
				say("ib_srp: REJ received", "ib_srp: SRP LOGIN from a to b REJECTED, reason 0x00010006",
					"reconnect attempt 1 failed (-104)")
				check.NoError(t, m.Put(firstRemote, "failed_reconnects 1"))
			},
			func() {
				a := checked(t, h)
				check.That(t, a.DownSince.Equal(lost) && a.Reconnects == 1 && strings.Contains(a.Reason, "no ACL"), "got %+v", a)
				say("ib_srp: reconnect succeeded")
				check.NoError(t, m.Put(firstRemote, "state running", "failed_reconnects 0"))
			},
		)
		wantLines(t, m, 1, "the path is down", "no ACL", "the path is back")
		check.That(t, checked(t, h).DownSince.IsZero(), "a running path is down")
	})
}

func TestTimeDownWithoutTheLog(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		check.NoError(t, m.Put(firstRemote, "state fail-fast", "failed_reconnects 6", "reconnect_delay 5"))
		check.Equal(t, time.Since(checked(t, h).DownSince), 30*time.Second)
	})
}

func TestDaemonNotesAnUnnoticedLoss(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.SetPort(t, 1, "state 1: DOWN")
		m.SetPort(t, 2, "state 1: DOWN")
		tend(t, h, 5*time.Minute, func() {
			check.That(t, time.Since(checked(t, h).DownSince) > 4*time.Minute, "got %v", checked(t, h).DownSince)
			m.SetPort(t, 1)
			m.SetPort(t, 2)
		})
		wantLines(t, m, 2, "the path is down", "the path is back")
	})
}
