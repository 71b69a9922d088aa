//go:build lab

package verbs

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// kernelConnections lists those of ib_srp by their numbers, which change when it logs in again.
func kernelConnections(t *testing.T) string {
	t.Helper()
	return on(t, "client", `rdma resource show qp | awk '/type RC state RTS/ && !/ pid / {print $2, $4}'`)
}

func TestAutoPicksTheKernel(t *testing.T) { testAutoPicksTheKernel(t, infiniBand) }

func TestAutoPicksTheKernelOnRoCE(t *testing.T) { testAutoPicksTheKernel(t, roce) }

func testAutoPicksTheKernel(t *testing.T, f fabric) {
	begin(t)
	s := root.login(t, f.onePath)
	check.That(t, s.Frontend == "kernel" && strings.HasPrefix(s.LUNs[0].Device, "/dev/sd"), "got %+v", s)

	connections := kernelConnections(t)
	root.srpinit(t, 6, "bench --duration 100ms "+f.onePath)
	nobody.srpinit(t, 6, "login "+socket+f.onePath)
	check.Equal(t, kernelConnections(t), connections)
}

func TestBesideAMountedDiskOfSRPDaemon(t *testing.T) {
	begin(t)
	on(t, "target", "mkfs.ext4 -qF -b 4096 -E lazy_itable_init=0 /run/guest/lun1.img")
	on(t, "client", `modprobe ib_srp; srp_daemon -e -c -o -i softib0 -p 1
		until disk=$(ls /sys/class/scsi_device/*:1/device/block 2>/dev/null) && [ -b "/dev/$disk" ]; do sleep 0.1; done
		mkdir -p /mnt/a; mount /dev/$disk /mnt/a; echo before >/mnt/a/file; sync /mnt/a/file`)
	connections := kernelConnections(t)
	check.That(t, connections != "", "ib_srp has no connection")

	for _, command := range []string{"login " + socket, "login --foreground " + socket, "bench "} {
		nobody.srpinit(t, 6, command+infiniBand.onePath, "--initiator-ext")
	}
	s := nobody.login(t, socket+"--initiator-ext 17 "+infiniBand.onePath)
	startWriter(t, nobody, s).finish()

	on(t, "client", "echo after >>/mnt/a/file; umount /mnt/a")
	check.Equal(t, kernelConnections(t), connections)
	wantText(t, on(t, "target", "debugfs -R 'cat file' /run/guest/lun1.img"), "before\nafter\n")
}

func TestTheKernelEvictsNoSession(t *testing.T) { testTheKernelEvictsNoSession(t, infiniBand) }

func TestTheKernelEvictsNoSessionOnRoCE(t *testing.T) { testTheKernelEvictsNoSession(t, roce) }

// The session is another user's, so root's records do not have it.
func testTheKernelEvictsNoSession(t *testing.T, f fabric) {
	begin(t)
	s := nobody.login(t, socket+f.onePath)
	root.srpinit(t, 6, "login --frontend kernel "+f.onePath)
	root.srpinit(t, 6, "bench "+f.onePath)
	wantVerbs(t, 1)
	check.Equal(t, root.login(t, "--initiator-ext 17 "+f.onePath).Frontend, "kernel")

	on(t, "client", "nbdcopy <(head -c 64k /dev/urandom) '"+s.LUNs[0].URI+"'")
	root.srpinit(t, 0, "logout --all")
	check.Equal(t, nobody.health(t).reconnects(), 0)
	wantVerbs(t, 1)
}
