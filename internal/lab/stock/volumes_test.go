//go:build lab

package stock

import (
	"fmt"
	"io"
	"regexp"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// The group auto on LUN 0 is udev's to activate, and fstab's to mount. LUN 1 is srpinit's, with LVM on LUKS.
const (
	makeVolumes = `export DM_DISABLE_UDEV=1 LVM_SYSTEM_DIR=/tmp/lvm; mkdir -p /tmp/lvm; printf key >/tmp/key
		modprobe -d $cache/kernel -a loop xts dm_crypt
		for n in 0 1; do f=/run/guest/lun$n.img; fallocate -p -l $(stat -c %s $f) $f; done
		zero=$(losetup --find --show /run/guest/lun0.img); one=$(losetup --find --show -b 4096 /run/guest/lun1.img)
		cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 $one /tmp/key
		cryptsetup open --key-file /tmp/key $one made; vgcreate auto $zero; vgcreate inner /dev/mapper/made
		for group in auto inner; do
			lvcreate -n data -L 8M $group; lvcreate -n idle -L 8M $group; mkfs.ext4 -q /dev/$group/data
		done
		vgchange -an auto inner; cryptsetup close made; losetup -D`
	checkVolumes = `export DM_DISABLE_UDEV=1 LVM_SYSTEM_DIR=/tmp/lvm
		losetup --find /run/guest/lun0.img
		cryptsetup open --key-file /tmp/key $(losetup --find --show -b 4096 /run/guest/lun1.img) made
		vgchange -ay auto inner
		for fs in /dev/{auto,inner}/data; do e2fsck -fn $fs; dumpe2fs -h $fs; debugfs -R 'cat token' $fs; done
		vgchange -an auto inner; cryptsetup close made; losetup -D`
)

// All jobs but the first have no fstab. They leave LUN 0 to a plain login, at an address that the file lacks.
const (
	byFile = `mountpoint /srv/auto; mountpoint /srv/inner; test -e /dev/auto/idle; srpinit status --check
		echo ` + token + ` | tee /srv/{auto,inner}/token`
	byHand = `mountpoint /srv/inner; srpinit login --frontend ublk --lun 0 \
		id_ext=` + targetGUID + `,ioc_guid=` + targetGUID + `,dest=192.0.2.12:5555,initiator_ext=1
		udevadm wait --timeout=60 /dev/auto/data /dev/auto/idle; mkdir -p /srv/auto
		`
	// Without _netdev, systemd would unmount it only after the network has gone.
	stopDaemon = byHand + `mount /dev/auto/data /srv/auto; echo ` + token + ` >/srv/inner/token
		systemctl start busy; until [ -e /run/busy ]; do sleep 0.1; done
		systemctl stop srpinit; test -b /dev/ublkb0; mountpoint /srv/auto; mountpoint /srv/inner`
	loseTarget = byHand + `mount -o _netdev /dev/auto/data /srv/auto; echo lost | tee /srv/{auto,inner}/token
		echo CUT; read`
	oneLUN = " fstab=no systemd.setenv=SRPINIT_CONFIG=/etc/srpinit/one.yaml"
)

// busy.service holds /srv/auto. It writes the token there 5 s after srpinit-shutdown.service has begun its work.
const (
	busyUnit   = "[Service]\nExecStart=/bin/sh /busy\nKillMode=mixed\nTimeoutStopSec=150\n"
	busyScript = `finish() {
			while [ "$(systemctl show -P SubState srpinit-shutdown)" = exited ]; do sleep 0.5; done
			sleep 5; echo ` + token + ` >token; exit 0
		}
		cd /srv/auto; trap finish TERM; : >/run/busy; sleep infinity & wait`
)

func TestShutdownReleasesVolumes(t *testing.T) {
	inLab(t, ethernet, func(s system) {
		const config = "timeout: 150s\nrecovery.limit: never\ntargets: [{name: t, address: '" + openTarget + "'%s}]\n" +
			"mounts: [{source: /dev/inner/data, path: /srv/inner, luks: t/1, key_file: key, fsck: true}]\n"
		s.write("/etc/srpinit/key", "key")
		s.write("/etc/srpinit/config.yaml", fmt.Sprintf(config, ""))
		s.write("/etc/srpinit/one.yaml", fmt.Sprintf(config, ", luns: [1], frontend: nbd"))
		s.write("/etc/systemd/system/busy.service", busyUnit)
		s.write("/busy", busyScript)
		s.setJobs(map[string]string{"file": byFile, "stop": stopDaemon, "lose": loseTarget})
		s.write("/etc/fstab", "/dev/auto/data /srv/auto ext4 _netdev,x-systemd.device-timeout=150 0 0\n")
		s.write("/etc/systemd/network/50-lab.network",
			"[Match]\nType=ether\n[Link]\nMTUBytes=9000\n[Network]\nAddress=192.0.2.4/24\nLinkLocalAddressing=no\n")
		for _, unit := range []string{"", "-up", "-down", "-shutdown", "-shutdown-watch"} {
			s.write("/etc/systemd/system/srpinit"+unit+".service.d/console.conf", "[Service]\nStandardOutput=tty\n")
		}
		s.run("systemctl enable srpinit srpinit-up systemd-networkd blk-availability lvm2-monitor; " +
			"mkinitramfs -c zstd -o /local.img " + s.release)
		s.keep("/local.img")
		s.keepFileSystem()
	}, func() {
		t.Run("file", func(t *testing.T) {
			wantCleanShutdown(t, bootWithVolumes(t, "job=file"))
		})
		t.Run("stopped daemon", func(t *testing.T) {
			wantCleanShutdown(t, bootWithVolumes(t, "job=stop systemd.mask=blk-availability.service"+oneLUN))
		})
		t.Run("target away", func(t *testing.T) {
			n := bootWithVolumes(t, "job=lose"+oneLUN)
			n.Expect("CUT")
			labtest.Run(t, "nft", `table bridge away {
				chain node { type filter hook postrouting priority 0; ip saddr 192.0.2.4 drop; }
			}`)
			_, err := io.WriteString(n.Keyboard, "\n")
			check.NoError(t, err)
			n.Expect("JOB DONE", "logged out by force", "reboot: Power down")
			check.Equal(t, regexp.MustCompile(`Timed out|Kernel panic|ordering cycle`).FindString(n.Screen()), "")
		})
	})
}

func bootWithVolumes(t *testing.T, cmdline string) *labtest.Node {
	t.Helper()
	labtest.On(t, "target", "cache="+labtest.Cache(t)+"\n"+makeVolumes)
	return labtest.PowerOn(t, "local.img", "root=/dev/vda rw systemd.show_status=1 "+cmdline,
		"-drive", "file=root.ext4,format=raw,if=virtio")
}

func wantCleanShutdown(t *testing.T, n *labtest.Node) {
	t.Helper()
	n.WantPowerOff()
	_, shutdown, _ := strings.Cut(n.Screen(), "JOB DONE")
	labtest.WantText(t, shutdown, "released the logical volume auto/idle", "released the container luks-", "logged out")
	check.Equal(t, regexp.MustCompile(`FAILED|ordering cycle|mounted or held|by force`).FindString(n.Screen()), "")
	out := labtest.On(t, "target", checkVolumes)
	check.That(t, !strings.Contains(out, "needs_recovery"), "a journal was left open:\n%s", out)
	check.Equal(t, strings.Count(out, token), 2)
}
