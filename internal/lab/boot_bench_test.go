//go:build lab

package lab

import (
	"strconv"
	"testing"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const statedTarget = "id_ext=" + targetGUID + ",ioc_guid=" + targetGUID + ",dest=" + openTarget

// byHand does the least that a boot takes with the usual tools.
const byHand = `#!/bin/busybox sh
set -e; PATH=/bin
mkdir -p /proc /sys /sysroot
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
modprobe -a virtio_net crc32_generic crc32c_generic rdma_rxe ib_srp sd_mod ext4
ip addr add 192.0.2.4/24 dev eth0; ip link set eth0 up
/usr/bin/rdma link add rxe0 type rxe netdev eth0
until echo ` + statedTarget + ` >/sys/class/infiniband_srp/srp-rxe0-1/add_target; do usleep 10000; done
until [ -b /dev/sd?1 ] && mount -t ext4 /dev/sd?1 /sysroot; do usleep 10000; done
for dir in dev sys proc; do mount -o move /$dir /sysroot/$dir; done
exec /bin/switch_root /sysroot /sbin/init
`

// BenchmarkBoot times the way from /init to the real init, by the guest's clock.
// All three images have the same modules.
func BenchmarkBoot(b *testing.B) {
	storeRoot(b, "dmesg | grep -E 'Run /init|REAL INIT'")
	writeShared(b, "init", []byte(byHand))
	run(b, "sh", "-ec",
		`mkdir hand; cd hand; cpio --quiet -id 'lib/*' 'dev/*' <"$0"; mkdir -p bin; cp /bin/busybox bin; install ../init init
		for name in mkdir mount modprobe ip usleep switch_root; do ln -s busybox bin/$name; done
		cp -L --parents /usr/bin/rdma $(ldd /usr/bin/rdma | grep -o '/[^ ]*') .
		find . | cpio --quiet -o -H newc >../by-hand`, image(b))
	ours := nodeIP + "srp.target=" + statedTarget + nodeRoot + " rootfstype=ext4"
	boots := []contestant{
		{"busybox", "by-hand", ""}, {"kernel", image(b), ours + " srp.rxe=eth0"}, {"userspace", image(b), ours},
	}
	for _, cpus := range []string{"1", "2"} {
		b.Run("cpus="+cpus, func(b *testing.B) { timeBoots(b, cpus, boots) })
	}
}

type contestant struct{ name, image, cmdline string }

// timeBoots runs them in turns, and compares each with the first.
func timeBoots(b *testing.B, cpus string, boots []contestant) {
	const rounds = 5
	seconds := make([][]float64, len(boots))
	for range rounds {
		for i, boot := range boots {
			dropSessions(b) // or this connection would be a stale one
			n := powerOn(b, boot.image, boot.cmdline, "-smp", cpus)
			stamps := n.Expect(`([\d.]+)\] Run /init.*\n\[ *([\d.]+)\] REAL INIT`)
			n.WantPowerOff()
			from, err := strconv.ParseFloat(stamps[1], 64)
			check.NoError(b, err)
			to, err := strconv.ParseFloat(stamps[2], 64)
			check.NoError(b, err)
			seconds[i] = append(seconds[i], to-from)
		}
	}
	for i, boot := range boots {
		var ratios table.Rounds
		for round, s := range seconds[i] {
			ratios = append(ratios, s/seconds[0][round])
		}
		b.Logf("%s: %.2f s, %v times busybox's", boot.name, table.Rounds(seconds[i]).Median(), ratios)
	}
}
