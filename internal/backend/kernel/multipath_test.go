package kernel_test

import (
	"net"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
)

// The daemon may still be scanning a path that a login reuses, and a map holds a path before it uses it.
func TestAwaitMaps(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		// It need not answer: multipathd is asked nothing about a path that a map holds.
		check.NoError(t, m.Put("run", "multipathd.pid"))
		multipathd, err := new(net.ListenConfig).Listen(t.Context(), "unix", string(m.Tree)+"/run/multipathd.socket")
		check.NoError(t, err)
		defer multipathd.Close()
		sessions := listed(t, h)
		join(t, m, sessions...)
		check.NoError(t, m.Put("sys/class/block/dm-0", "size 2048", "dm/suspended 1"))
		for i := range sessions {
			sessions[i].Disks = nil
		}

		const reloadTime = 1100 * time.Millisecond
		began := time.Now()
		reload := time.AfterFunc(reloadTime, func() { _ = m.Put("sys/class/block/dm-0", "dm/suspended 0") })
		defer reload.Stop()
		h.Kernel.AwaitMaps(t.Context(), sessions)
		took := time.Since(began)
		check.That(t, took >= reloadTime && took < 2*reloadTime, "it has waited for %v", took)
	})
}
