package attach_test

// Each test here is one thing that goes wrong in the field, on both data paths where it can. Elsewhere are:
//
//	A controller restarts: cmd/srpinit/testdata/up.txtar
//	Path lookups fail after a boot: up.TestWaitsForThePortTheSMAndTheTarget
//	Hosts log in to all that they see: up.TestLogsInOnlyToWhatIsNamedOrAllowed
//	Traps come in bursts: ioc.TestWatchFollowsTraps

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/doctor/identity"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// refuse has the kernel fail each login to left, and log why.
func refuse(m *fakehost.Machine, message string) {
	m.Refuse = func(context.Context, string) ([]string, error) {
		return []string{"scsi host0: " + message, "scsi host0: ib_srp: Connection 0/1 to fe80::33 failed"}, unix.ECONNRESET
	}
}

const notInACL = "ib_srp: SRP LOGIN from fe80:0000:0000:0000:0000:0000:0000:0011 to " +
	"fe80:0000:0000:0000:0000:0000:0000:0033 REJECTED, reason 0x00010006"

func refuseAll(req *srp.LoginReq) *connection.RejectError {
	return target.Refusal(req, srp.RejectChannelLimit)
}

func TestFieldACLLacksTheExtension(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		const id = "0x00000000000000330000000000000011"
		ids, _ := identity.For(t.Context(), m.Host(t, fakehost.OnePort, "initiator_ext=target-guid"),
			fakehost.Parse(t, fakehost.Controller), resolve.Options{}, backend.Auto)
		check.DeepEqual(t, fakehost.Spellings(ids[0]),
			[]string{"LIO " + id, "LIO 0000:0000:0000:0011", "SCST fe80:0000:0000:0000:0000:0000:0000:0011", "SCST " + id})
		m.WantLines(t)

		refuse(m, notInACL)
		_, failures := m.Login(t, fakehost.Controller, resolve.Options{}, fakehost.OnePort, "initiator_ext=target-guid")
		for _, n := range ids[0].Names {
			fakehost.WantFailure(t, failures[0], errcode.Refused, n.Software+", "+n.Where+": "+n.Name)
		}
	}, fakehost.Left)

	sent := make(chan srp.PortID, 1)
	a := fakehost.Serve(t, target.Config{
		Screen: func(req *srp.LoginReq) *connection.RejectError { sent <- req.Initiator; return refuseAll(req) },
	})
	ids, _ := identity.For(t.Context(), a.Host(t, "initiator_ext=reversed"), fakehost.Parse(t, a.Address),
		resolve.Options{}, backend.Auto)
	check.Equal(t, len(sent), 0)
	_, err := a.Open(t, "initiator_ext=reversed")
	id, dialled := "0x"+(<-sent).String(), strings.TrimSuffix(a.Address, ":5555")
	check.DeepEqual(t, fakehost.Spellings(ids[0]), []string{"LIO " + id, "SCST " + dialled})
	fakehost.WantFailure(t, err, errcode.Refused, "LIO, under a target named by its GID: "+id,
		"connects to it: "+dialled)
}

// SCST refuses nobody. It shows no disk to an initiator that is in no group.
func TestFieldSCSTShowsNoDisk(t *testing.T) {
	a := fakehost.Serve(t, target.Config{Emulate: target.SCST})
	_, err := a.Open(t)
	fakehost.WantFailure(t, err, errcode.NotFound, "shows no disk",
		"connects to it: "+strings.TrimSuffix(a.Address, ":5555"))
}

func TestFieldLinuxRefusesWithChannelLimit(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		refuse(m, notInACL)
		_, failures := m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		fakehost.WantFailure(t, failures[0], errcode.Refused, "probably missing from the target's ACL", "0x00010006")
	})
	_, err := fakehost.Serve(t, target.Config{Screen: refuseAll}).Open(t)
	fakehost.WantFailure(t, err, errcode.Refused, "probably missing from the target's ACL", "0x00010006")
}

func TestFieldArrayIsOutOfConnections(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		refuse(m, "  REJ reason 0x3")
		check.NoError(t, m.Put("sys/module/ib_srp/parameters", "ch_count 6"))
		_, failures := m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		fakehost.WantFailure(t, failures[0], errcode.Refused, "resources", "up to 6 channels", "--set kernel.ch_count=3",
			"tried 3 times")
		_, failures = m.Login(t, fakehost.Stated+",ch_count=16", resolve.Options{}, fakehost.OnePort)
		fakehost.WantFailure(t, failures[0], errcode.Refused, "up to 16 channels", "--set kernel.ch_count=8")
	})
	_, err := fakehost.Serve(t, target.Config{Screen: func(*srp.LoginReq) *connection.RejectError {
		return &connection.RejectError{Reason: ib.RejectNoResources}
	}}).Open(t)
	fakehost.WantFailure(t, err, errcode.Refused, "resources", "only 1 channel", "Log other initiators out")
}

// The controllers' profiles promise 4148 bytes, and they take only 996.
func TestFieldMessagesAreTooLarge(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		refuse(m, "ib_srp: SRP_LOGIN_REJ: requested max_it_iu_len too large")
		tooLarge := m.Refuse
		m.Refuse = func(ctx context.Context, line string) ([]string, error) {
			if strings.HasSuffix(line, "=996") {
				return nil, nil
			}
			return tooLarge(ctx, line)
		}
		attached, _ := m.Login(t, fakehost.Controller, resolve.Options{}, fakehost.OnePort)
		check.Equal(t, len(attached), 1)
		m.WantLines(t, fakehost.Line(1, "33", "ffff", ",max_it_iu_size=4148"),
			fakehost.Line(1, "33", "ffff", ",max_it_iu_size=996"))
	}, fakehost.Left)

	asked := make(chan uint32, 8)
	cfg := target.Config{MessageSize: 996, Controllers: testbed.Controllers(fakehost.Disks(t, 512)...)}
	cfg.Controllers[0].Profile.SendSize = 4148
	cfg.Screen = func(req *srp.LoginReq) *connection.RejectError {
		asked <- req.MaxIULen
		return nil
	}
	_, err := fakehost.Serve(t, cfg).Open(t)
	check.NoError(t, err)
	check.DeepEqual(t, []uint32{<-asked, <-asked}, []uint32{4148, 996})
}

func TestFieldDepthIsLowered(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort, "queue_depth=512")
		m.WantLog(t, `"asked":512,"granted":62`)
	})
	for _, tc := range []struct{ set, keys string }{{"queue_depth=512", ""}, {"", ",queue_size=512"}, {}} {
		a := fakehost.Serve(t, target.Config{Credits: 64}, 512)
		a.Address = fmt.Sprintf("id_ext=%v,ioc_guid=%v,dest=%s%s", testbed.Entry.IDExt, testbed.Entry.IOCGUID, a.Address,
			tc.keys)
		_, err := a.Open(t, strings.Fields(tc.set)...)
		check.NoError(t, err)
		check.Equal(t, strings.Contains(a.Log.String(), `"asked":512,"granted":63`), tc.set+tc.keys != "")
		check.Equal(t, strings.Contains(a.Log.String(), `"asked"`), tc.set+tc.keys != "")
	}
}

func TestFieldSessionHasNoDisks(t *testing.T) {
	const text = "the login worked, but the target shows no disk"
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.NoDisks = true
		_, failures := m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		fakehost.WantFailure(t, failures[0], errcode.NotFound, text, "maps to initiator 00000000000000000000000000000011")
		all, _ := m.Host(t).Attached(t.Context())
		check.Equal(t, len(all), 0)
	})
	a := fakehost.Serve(t, target.Config{})
	_, err := a.Open(t)
	fakehost.WantFailure(t, err, errcode.NotFound, text)
	fakehost.WantLast(t, fakehost.Examine(t, a.Host(t), a.Address, false), doctor.StepLUNs, errcode.NotFound, text)
}

func TestFieldLUN0IsAControllerAndSectorsAre4K(t *testing.T) {
	wantDisk := func(t *testing.T, n int, number uint64, blockSize int, size int64) {
		check.Equal(t, fmt.Sprint(n, number, blockSize, size), fmt.Sprint(1, 1, 4096, 1<<20))
	}
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		attached, _ := m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		d := attached[0].Disks[0]
		wantDisk(t, len(attached[0].Disks), d.Number, d.BlockSize, d.Size)
	})
	a := fakehost.Serve(t, target.Config{Intercept: func(ch *target.Channel, iu []byte) bool {
		var cmd srp.Cmd
		if cmd.Parse(iu) != nil || cmd.LUN.Number() != 0 || cmd.CDB.Opcode() != scsi.OpInquiry {
			return false
		}
		const arrayController = 0x0c
		data := (&scsi.InquiryData{Peripheral: arrayController}).Append(nil)
		return ch.Write(connection.Region(cmd.Buffers[0]), data, func(error) {}) == nil &&
			ch.Send((&srp.Rsp{Tag: cmd.Tag, Credits: 1}).Append(nil), nil) == nil
	}}, 512, 4096)
	fakehost.WantSteps(t, fakehost.Examine(t, a.Host(t), a.Address, false), "has disks at LUN 1;",
		"has other devices at LUN 0")
	s, err := a.Open(t)
	check.NoError(t, err)
	d := s.Disks[0].Info()
	wantDisk(t, len(s.Disks), d.Number, d.BlockSize, d.Size)
}

// lab.TestRescan has the real kernel lose and regain disks.
func TestFieldDeletedDisksAndDeadHosts(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		attached, _ := m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		h := m.Host(t, fakehost.OnePort)
		check.NoError(t, m.DeleteDisk("host0"))
		fakehost.WantLast(t, fakehost.Examine(t, h, fakehost.Stated, false), doctor.StepLUNs, errcode.NotFound,
			"srpinit rescan")
		attached, failures := h.Rescan(t.Context(), attached)
		check.That(t, len(failures) == 0 && len(attached[0].Disks) == 1, "got %v, %v", attached, failures)

		check.NoError(t, m.Put("sys/class/srp_remote_ports/port-0:1", "state fail-fast"))
		fakehost.WantLast(t, fakehost.Examine(t, h, fakehost.Stated, false), doctor.StepLogin, errcode.Failed,
			"attached as host0, but fail-fast", "logout --force host0")
		attached, _ = h.Attached(t.Context())
		_, failures = h.Logout(t.Context(), attached, true)
		check.That(t, len(failures) == 0 && m.Get("sys/class/scsi_host/host0/proc_name") == "", "the host stays: %v",
			failures)
		attached, _ = m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		check.That(t, !attached[0].Reused && attached[0].State == backend.Running, "got %v", attached)
	}, fakehost.Left)
}

func TestFieldPortAndSMComeAndGo(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		var sent atomic.Int64
		m.SetFilter(func(mad.LID, mad.LID, *ib.MAD) bool {
			sent.Add(1)
			return false
		})
		m.SetPort(t, 1, "state 1: DOWN")
		h, events := m.Host(t, fakehost.OnePort), make(chan string, 100)
		ctx, stop := context.WithCancel(t.Context())
		var watcher sync.WaitGroup
		defer watcher.Wait()
		defer stop()
		watcher.Go(func() {
			_ = h.Resolver.Watch(ctx, func(e ioc.Event) { events <- fmt.Sprint(e.Kind == ioc.Added, e.Target.Addr.LID) },
				func(error) { events <- "failed" })
		})
		expect := func(want ...string) {
			t.Helper()
			time.Sleep(time.Minute) // which a watch that spins would never let pass, in a bubble
			synctest.Wait()
			var got []string
			for range len(events) {
				got = append(got, <-events)
			}
			check.DeepEqual(t, slices.Sorted(slices.Values(got)), want)
		}
		expect("failed")
		check.Equal(t, sent.Load(), 0)
		m.SetPort(t, 1)
		expect("true 3")

		m.SA(t, 9, fakehost.Left, fakehost.Other)
		m.Serve(t, fakehost.Other)
		m.SetPort(t, 1, "sm_lid 0x9")
		expect("true 5")

		check.NoError(t, os.RemoveAll(string(m.Tree)+"/sys/class/infiniband/mlx5_0"))
		expect("false 3", "false 5")
		m.SetPort(t, 1)
		expect("true 3")
	}, fakehost.Left)
}
