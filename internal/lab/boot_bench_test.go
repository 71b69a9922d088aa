//go:build lab

package lab

import (
	"testing"
	"time"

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

// BenchmarkPathBoot times the way from /init to the real init, by the guest's clock.
// All three images have the same modules.
func BenchmarkPathBoot(b *testing.B) {
	storeRoot(b, "dmesg | grep -E 'Run /init|REAL INIT'")
	writeShared(b, "init", []byte(byHand))
	run(b, "sh", "-ec",
		`mkdir hand; cd hand; cpio --quiet -id 'lib/*' 'dev/*' <"$0"; mkdir -p bin; cp /bin/busybox bin; install ../init init
		for name in mkdir mount modprobe ip usleep switch_root; do ln -s busybox bin/$name; done
		cp -L --parents /usr/bin/rdma $(ldd /usr/bin/rdma | grep -o '/[^ ]*') .
		find . | cpio --quiet -o -H newc >../by-hand`, image(b))
	ours := nodeIP + "srp.target=" + statedTarget + nodeRoot + " rootfstype=ext4"
	boots := []contestant{
		{"the busybox script", "by-hand", ""},
		{"a kernel session", image(b), ours + " srp.rxe=eth0"},
		{"a userspace session", image(b), ours},
	}
	for _, cpus := range []string{"1", "2"} {
		b.Run("cpus="+cpus, func(b *testing.B) { timeBoots(b, cpus, boots) })
	}
}

type contestant struct{ name, image, cmdline string }

// timeBoots runs them in turns, and compares each with the first.
func timeBoots(b *testing.B, cpus string, boots []contestant) {
	times := make([][]time.Duration, len(boots))
	for round := range *deviceRounds {
		for turn := range boots {
			i := (round + turn) % len(boots)
			times[i] = append(times[i], timeBoot(b, cpus, boots[i]))
		}
	}
	processors := map[string]string{"1": "one processor", "2": "two processors"}[cpus]
	for i := 1; i < len(boots); i++ {
		race := table.Race{Work: "With " + processors + ", a boot from " + boots[i].name, Peer: boots[0].name, Goal: 1}
		for round, ours := range times[i] {
			race.Add(ours, times[0][round])
		}
		race.Report(b)
	}
}

func timeBoot(b *testing.B, cpus string, boot contestant) time.Duration {
	dropSessions(b) // or this connection would be a stale one
	n := powerOn(b, boot.image, boot.cmdline, "-smp", cpus)
	stamps := n.Expect(`([\d.]+)\] Run /init.*\n\[ *([\d.]+)\] REAL INIT`)
	n.WantPowerOff()
	from, err := time.ParseDuration(stamps[1] + "s")
	check.NoError(b, err)
	to, err := time.ParseDuration(stamps[2] + "s")
	check.NoError(b, err)
	return to - from
}
