package kernel_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/doctor/identity"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
)

// unwritten is the statistics of a disk that has only been read.
const unwritten = "stat 9 0 72 1 0 0 0 0 0 1 1 0 0 0 0 0 0"

// join puts the first disks of some sessions into one map, and fits the timers.
func join(t *testing.T, m *fakehost.Machine, sessions ...backend.Attachment) {
	for _, a := range sessions {
		name := filepath.Base(a.Disks[0].Device)
		check.NoError(t, m.Put("sys/class/block", name+"/holders/dm-0", "dm-0/slaves/"+name, "dm-0/dm/uuid mpath-a"))
	}
	m.Host(t).Kernel.Tune(t.Context())
}

func unitDir(host string, lun int) string {
	n := strings.TrimPrefix(host, "host")
	return fmt.Sprintf("sys/class/scsi_host/%s/device/target%s:0:0/%[2]s:0:0:%d", host, n, lun)
}

func TestOnlyAMapMakesAPathFailFast(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		attached, _ := m.Login(t, fakehost.Controller, resolve.Options{})
		host := attached[0].Name
		state := func() string { return timers(m, host) + " " + m.Get(unitDir(host, 1)+"/timeout") }
		check.Equal(t, state(), "5 600 off 660")
		join(t, m, attached...)
		check.Equal(t, state(), "5 5 off 30")

		// A second disk has no map, like an array's management LUN.
		check.NoError(t, m.Put(unitDir(host, 2), "inquiry \x00", "timeout 30", "block/sdz/size 8", "block/sdz/ro 0",
			"block/sdz/queue/logical_block_size 512"))
		check.NoError(t, errors.Join(m.Put("dev", "sdz"), m.Put("sys/class/block/sdz", unwritten, "queue/iostats 1")))
		m.Host(t).Kernel.Tune(t.Context())
		check.Equal(t, state(), "5 5 off 30")
		for _, use := range []string{"sdz1/holders/dm-7", "stat 9 0 72 1 1 0 8 0 0 1 1 0 0 0 0 0 0"} {
			check.NoError(t, m.Put("sys/class/block/sdz", use))
			m.Host(t).Kernel.Tune(t.Context())
			check.Equal(t, state(), "5 600 off 660")
			check.NoError(t, os.RemoveAll(string(m.Tree)+"/sys/class/block/sdz/sdz1"))
		}
	}, fakehost.Left)
}

func TestTimersStatedToTheKernelStay(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		check.NoError(t, m.Put("", "etc/modprobe.d/srp.conf # options ib_srp reconnect_delay=10\noptions ib-srp ch_count=1 "+
			"\\\n fast_io_fail_tmo=15"))
		m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		check.Equal(t, timers(m, "host0"), "5 15 off") // though that is the module's default

		check.NoError(t, m.Put("sys/class/srp_remote_ports/port-0:1", "dev_loss_tmo 128"))
		m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		check.Equal(t, timers(m, "host0"), "5 15 128")
		check.That(t, !strings.Contains(m.Log.String(), "asked"), "got %s", &m.Log)

		m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort, "kernel.fast_io_fail_tmo=200")
		check.Equal(t, timers(m, "host0"), "5 200 off")
		m.WantLog(t, `"asked":128,"granted":"off"`)
	})
}

func TestFurtherPortsTakeTheirGUIDs(t *testing.T) {
	ids := func(attached []backend.Attachment) (text string) {
		for _, a := range attached {
			text += fmt.Sprintf("%s:%s ", a.Address[30:], a.Initiator[14:16])
		}
		return text
	}
	for late, want := range map[string]string{"none": "33:00 33:00 44:44 44:44 ", "33": "33:33 33:33 44:00 44:00 "} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			m.Refuse = func(_ context.Context, line string) ([]string, error) {
				if strings.Contains(line, late+",pkey") {
					return nil, unix.ECONNRESET
				}
				return nil, nil
			}
			m.Login(t, fakehost.Controller, resolve.Options{})
			m.Refuse = nil
			predicted, _ := identity.For(t.Context(), m.Host(t), fakehost.Parse(t, fakehost.Controller), resolve.Options{},
				backend.Auto)
			for range 2 {
				attached, failures := m.Login(t, fakehost.Controller, resolve.Options{})
				check.That(t, len(failures) == 0 && ids(attached) == want, "got %s and %v, want %s", ids(attached), failures, want)
				for i, a := range attached {
					check.That(t, predicted[i].Initiator.String() == a.Initiator && predicted[i].Other != predicted[i].Initiator,
						"got %+v", predicted[i])
				}
			}
		}, fakehost.Right, fakehost.Left)
	}
}

func TestKernelIsNotLeftWithASilentSM(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.SetPort(t, 1, "sm_lid 0x9")
		_, failures := m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		fakehost.WantFailure(t, failures[0], errcode.TimedOut, "the subnet manager does not answer", "sminfo")
		check.Equal(t, len(m.Lines()), 0)
	}, fakehost.Left)
}

func TestSessionIsRecordedBeforeItIsMade(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		var line string
		m.Refuse = func(ctx context.Context, written string) ([]string, error) {
			line = written
			<-ctx.Done()
			return nil, context.Cause(ctx)
		}
		m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort, "login.attempts=1")
		m.Refuse = nil
		check.NoError(t, m.Store(t.Context(), "srp-mlx5_0-1/add_target", line)) // the kernel goes on
		all, err := m.Host(t).Attached(t.Context())
		check.That(t, err == nil && all[0].Ours, "got %+v, %v", all, err)
		m.Host(t).Kernel.AwaitLogins(t.Context())
		check.Equal(t, timers(m, "host0"), "5 600 off")
	}, fakehost.Left)
}

func TestFailedLoginClaimsNoLaterSession(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.Refuse = func(context.Context, string) ([]string, error) { return nil, errors.New("cannot start the helper") }
		m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		m.Refuse = nil
		_, line, _ := strings.Cut(m.Lines()[0], " ")
		check.NoError(t, m.Store(t.Context(), "srp-mlx5_0-1/add_target", line))
		all, err := m.Host(t).Attached(t.Context())
		check.That(t, err == nil && !all[0].Ours, "got %+v, %v", all, err)
	}, fakehost.Left)
}

func TestSilentPortLetsTheNextHaveItsTurn(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.Refuse = func(ctx context.Context, line string) ([]string, error) {
			if strings.Contains(line, "33,pkey") {
				<-ctx.Done()
			}
			return nil, context.Cause(ctx)
		}
		attached, failures := m.Login(t, fakehost.Controller, resolve.Options{}, fakehost.OnePort)
		check.That(t, len(attached) == 1 && len(m.Lines()) == 2, "got %v", m.Lines())
		fakehost.WantFailure(t, failures[0], errcode.TimedOut, "no answer")
	}, fakehost.Left, fakehost.Right)
}

func TestLastPathOfAMapWaits(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		attached, _ := m.Login(t, fakehost.Controller, resolve.Options{})
		join(t, m, attached...)
		check.NoError(t, os.RemoveAll(string(m.Tree)+"/sys/class/block/"+filepath.Base(attached[1].Disks[0].Device)))
		m.Host(t).Logout(t.Context(), attached[1:], true)
		check.Equal(t, timers(m, attached[0].Name), "5 600 off") // though the map still lists the other
	}, fakehost.Left)
}

func TestIdleSessionShowsItsLostPath(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		sm := m.SA(t, 2, fakehost.Left)
		m.SetPort(t, 1, "sm_lid 0x2")
		m.Login(t, fakehost.Controller, resolve.Options{}, fakehost.OnePort)
		want := func(state, reason string) {
			t.Helper()
			h := m.Host(t)
			all, _ := h.Attached(t.Context())
			a := h.Kernel.CheckPaths(t.Context(), all)[0]
			check.That(t, a.State == state && strings.Contains(a.Reason, reason) && a.Unchecked == "", "got %+v", a)
			check.NoError(t, h.Close())
		}
		want(backend.Running, "")
		sm.SetNodes()
		want(ibsrp.Unreachable, "has no path")
		moved := fakehost.Left
		moved.LID = 77
		sm.SetNodes(moved)
		want(ibsrp.Unreachable, "the target's port does not answer")
		m.SetPort(t, 1, "sm_lid 0x9")
		want(backend.Running, "")
		m.SetPort(t, 1, "state 1: DOWN")
		want(ibsrp.Unreachable, "the local port")
	}, fakehost.Left)
}

func TestTendKeepsReconnectsFrequent(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		const remote = "sys/class/srp_remote_ports/port-0:1"
		delay, past := filepath.Join(string(m.Tree), remote, "reconnect_delay"), time.Unix(1, 0)
		h := m.Host(t)
		ctx, cancel := context.WithCancel(t.Context())
		var tending sync.WaitGroup
		tending.Go(func() { h.Kernel.Tend(ctx) })
		defer tending.Wait()
		defer cancel()
		for _, retries := range []int{3, 12, 13} {
			time.Sleep(time.Second / 3) // between its ticks
			check.NoError(t, errors.Join(m.Put(remote, "state blocked", fmt.Sprint("failed_reconnects ", retries)),
				os.Chtimes(delay, past, past)))
			time.Sleep(15 * time.Second)
			info, err := os.Stat(delay)
			check.NoError(t, err)
			check.That(t, info.ModTime().Equal(past) == (retries == 3), "after %d retries it was written at %v", retries,
				info.ModTime())
			check.Equal(t, timers(m, "host0"), "5 600 off")
		}
	})
}
