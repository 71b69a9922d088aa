package up

import (
	"context"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

const firstOnly = "targets: [0000000000000a00]"

func TestFollowPausesLongerAfterEachRefusal(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		n.Refuse = func(context.Context, string) ([]string, error) {
			return []string{
				"scsi host0: ib_srp: SRP LOGIN REJECTED, reason 0x00010001", "scsi host0: ib_srp: Connection 0/1 to fe80::33 " +
					"failed",
			}, unix.ECONNRESET
		}
		defer n.follow(n.machine(firstOnly, "login.attempts=1"))()
		time.Sleep(5 * time.Minute)
		before := len(n.Lines())
		time.Sleep(5 * time.Minute)
		attempts := len(n.Lines()) - before
		check.That(t, attempts >= 6 && attempts <= 21, "got %d attempts in five minutes", attempts)
	}, first)
}

func TestIdleDaemonLooksOnlyAfterASign(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		check.NoError(t, n.Put("sys/kernel", "uevent_seqnum 1"))
		m := n.machine(firstOnly)
		var looks atomic.Int64
		newHost := m.NewHost
		m.NewHost = func(log io.Writer) (*attach.Host, error) {
			looks.Add(1)
			return newHost(log)
		}
		defer n.follow(m)()
		time.Sleep(10*time.Minute + time.Second/2)
		looks.Store(0)
		time.Sleep(10 * time.Minute)
		// Other programs on this machine may mount something meanwhile.
		check.That(t, looks.Load() < 60, "got %d looks in ten minutes", looks.Load())

		check.NoError(t, n.DeleteDisk("host0"))
		check.NoError(t, n.Put("sys/kernel", "uevent_seqnum 2"))
		time.Sleep(2 * time.Second)
		check.Equal(t, n.logged("a disk has gone"), 1)
		sessions, err := n.Driver().Sessions()
		check.NoError(t, err)
		disks, _ := n.Driver().Disks(sessions[0])
		check.Equal(t, len(disks), 1)
	}, first, second, third)
}

func TestFurtherPortNeedsNoScan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := &node{Kernel: &fakesys.Kernel{Tree: fakesys.Tree(t.TempDir())}, t: t, nextLID: 100}
		sm, further := n.SA(t, 1, first, second), fakefabric.Node{LID: 6, GUID: 0x66, IOC: first.IOC} // second is silent
		n.Serve(t, first)
		n.Serve(t, further)
		n.setPort()
		defer n.follow(n.machine(firstOnly))()
		time.Sleep(30 * time.Second)
		sm.SetNodes(first, second, further)
		sm.Report(t, ib.Notice{Trap: ib.TrapInService, GID: further.GID()})
		time.Sleep(100 * time.Millisecond)
		n.wantSessions(first.IOC, first.IOC)
	})
}
