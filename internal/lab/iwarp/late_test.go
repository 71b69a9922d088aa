//go:build lab

package iwarp

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	roceTarget = " 192.0.2.2:5555"
	notLoaded  = "eth0's RDMA driver labroce is not loaded"
	unchanged  = "; test ! -e /sys/module/labroce"
)

// TestLateDriver gives the client's card the driver labroce, whose adapter has only RoCE v1.
func TestLateDriver(t *testing.T) {
	on(t, "client", "modprobe labcard; mkdir -p /run/modprobe.d")
	unloaded := func(name string, body func(t *testing.T)) {
		step(t, name, body)
		on(t, "client", "rm -f /run/modprobe.d/lab.conf; [ ! -e /sys/module/labroce ] || rmmod labroce")
	}

	unloaded("looking loads nothing", func(t *testing.T) {
		wantText(t, on(t, "client", "srpinit list"+roceTarget+unchanged), "will load the RDMA driver labroce")
		wantText(t, on(t, "client", "srpinit doctor"+roceTarget+unchanged), notLoaded, "answers discovery")
		wantText(t, on(t, "client", `modprobe -a bridge bonding
			ip link add link eth0 name vlan6 type vlan id 6
			ip link add bond6 type bond mode active-backup
			ip link add bridge6 up type bridge
			ip link set vlan6 master bond6
			ip link set bond6 master bridge6 up
			ip address add 198.51.100.3/24 dev bridge6
			srpinit doctor `+ids+`,dest=198.51.100.2:5555
			for link in bridge6 bond6 vlan6; do ip link delete $link; done`+unchanged), notLoaded)
		wantText(t, exits(t, 1, "client", "setpriv --reuid=65534 --regid=65534 --clear-groups srpinit login"+roceTarget),
			notLoaded, "need root")
	})
	unloaded("up loads it, and uses RoCE v1", func(t *testing.T) {
		const file = " --config late.yaml"
		on(t, "client", "echo 'targets: [{name: array, address: \"192.0.2.2:5555\", luns: [0]}]' >late.yaml; "+
			"srpinit up --dry-run"+file+unchanged)
		wantText(t, on(t, "client", "srpinit up --timeout 30s"+file+"; srpinit status --check"+file), "labroce0:1", "/dev/sd")
		wantNoText(t, on(t, "client", "cat /sys/class/infiniband/labroce0/ports/1/gid_attrs/types/[0-3] || true"), "v2")
		on(t, "client", write)
		wantWritten(t)
		wantText(t, on(t, "client", "srpinit doctor"+file), "the kernel's RoCE v1", "has id_ext 505400fffe000002")
		on(t, "client", "srpinit down"+file)
	})
	unloaded("another program has just loaded it", func(t *testing.T) {
		wantText(t, on(t, "client", "modprobe labroce; srpinit login"+roceTarget), "on labroce0:1")
	})
	unloaded("UDP is forced", func(t *testing.T) {
		const warning = "labroce may cut off srpinit's own RoCE"
		wantText(t, on(t, "client", "srpinit login --frontend ublk"+roceTarget+unchanged), warning, "/dev/ublkb0")
		wantText(t, on(t, "client", "srpinit login"+roceTarget+unchanged), warning, "/dev/ublkb0")
	})
	unloaded("it is blacklisted", func(t *testing.T) {
		out := on(t, "client", "echo blacklist labroce >/run/modprobe.d/lab.conf; srpinit login"+roceTarget+unchanged)
		wantText(t, out, "/dev/ublkb0")
		wantNoText(t, out, "labroce")
	})
	unloaded("the card has RoCE off", func(t *testing.T) {
		on(t, "client", "echo options labroce off=1 >/run/modprobe.d/lab.conf")
		wantText(t, on(t, "client", "srpinit login"+roceTarget), "loading the RDMA driver", "/dev/ublkb0")
		wantText(t, exits(t, 3, "client", "srpinit login --frontend kernel --timeout 3s"+roceTarget), "Switch RDMA on")
	})
}

func TestBootWithALateDriver(t *testing.T) {
	const mebibytes = 48
	drivers, image := os.Getenv(driversVariable), filepath.Join(labtest.Dir(), "initramfs")
	script, err := filepath.Abs("../../../packaging/initramfs")
	check.NoError(t, err)
	// A first build compiles u-root, which may outlast labtest.Patience.
	_, err = labtest.Output("sh", "-ec",
		`"$0" -d "$1" -k "$(ls "$1/lib/modules")" -n -m virtio_net -m labcard -m labroce "$2"`,
		script, drivers, image)
	check.NoError(t, err)
	token := labtest.BusyboxRoot(t, "/bin/srpinit status --check")
	labtest.MakeDisk(t, mebibytes)
	labtest.Store(t, 0, "root.img")
	n := labtest.PowerOn(t, image,
		"ip=192.0.2.4:::255.255.255.0:node:eth0:off srp.timeout=40s srp.target=192.0.2.2:5555 root=PARTLABEL=root rw")
	check.Equal(t, n.Expect("REAL INIT|The boot has failed")[0], "REAL INIT")
	n.Expect("labroce0:1 .*running", `Health: \S*ok`)
	n.WantPowerOff()
	labtest.WantCleanLUN(t, mebibytes, token)
}
