//go:build lab

package lab

import (
	"testing"

	"github.com/srpinit/srpinit/internal/lab/guide"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// addSecondInterface moves the client's second address to an interface of its own, eth1, until the test ends.
func addSecondInterface(t *testing.T) {
	t.Helper()
	run(t, "sh", "-c", "xz -dc $(srplab cache)/kernel/lib/modules/*/kernel/drivers/net/macvlan.ko.xz >macvlan.ko")
	on(t, "client", `[ -e /sys/module/macvlan ] || insmod $SRPLAB_DIR/macvlan.ko
		echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
		ip link add eth1 link eth0 address 52:54:00:00:01:03 type macvlan
		ip addr del 203.0.113.3/24 dev eth0
		ip addr add 203.0.113.3/24 dev eth1
		ip link set eth1 up`)
	forget := func() {
		on(t, "target", "ip neigh flush to 203.0.113.3")
		run(t, "ip", "neigh", "flush", "to", "203.0.113.3")
	}
	forget()
	t.Cleanup(func() {
		on(t, "client", `ip link del eth1
			ip addr add 203.0.113.3/24 dev eth0
			echo 0 >/proc/sys/net/ipv4/conf/all/arp_ignore`)
		forget()
	})
}

func TestEthernetGuide(t *testing.T) {
	page := guide.Read(t, "../../docs/start-ethernet.md")
	blank := func() {
		on(t, "target", "for f in /run/guest/lun[01].img; do fallocate -p -l $(stat -c %s $f) $f; done")
	}
	blank()
	t.Cleanup(blank)
	on(t, "client", "mountpoint -q /mnt || mount -t tmpfs tmp /mnt")
	addSecondInterface(t)
	run(t, "srplab", "multipathd", "on")
	t.Cleanup(func() {
		run(t, "srplab", "multipathd", "off")
		on(t, "client", "rm -rf /etc/srpinit /run/srpinit/{up,held}; rmmod scsi_dh_alua")
	})
	down := func() { on(t, "client", clientProgram+" down --force || true; "+clientProgram+" logout --all --force") }
	t.Cleanup(down)

	page.Run("1. Let the target admit this host", "2. Find the target", "3. Log in", "4. Make a file system")
	page.Run("5. Mount it from a config file", "6. Check the result")
	wantText(t, mounted(t), "/mnt/data", "/dev/ublkb")
	on(t, "client", "echo kept >/mnt/data/file")
	page.Run("Undo it all")
	check.Equal(t, mounted(t), "")

	// Soft RoCE on both interfaces stands in for an adapter with two ports. The device on eth0 also gets the address
	// of eth1, which is stacked on eth0. So the device on eth1 must come first.
	startKernelRDMA(t)
	on(t, "client", `rdma link delete rxe0
		rdma link add rxe0 type rxe netdev eth1
		rdma link add rxe1 type rxe netdev eth0`)
	t.Cleanup(func() {
		down()
		on(t, "client", "rdma link delete rxe1")
	})
	page.Run("Set up multipathd")
	on(t, "client", "until multipathd show daemon | grep -q idle; do sleep 0.2; done")
	page.Run("Bring the disks up")
	wantText(t, mounted(t), "/mnt/data", "/dev/dm-")
	check.Equal(t, on(t, "client", "cat /mnt/data/file"), "kept\n")
	wantHosts(t, 2)
	inClient(t, 0, "down")
	check.Equal(t, mounted(t), "")
}
