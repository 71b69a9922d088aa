//go:build lab

package stock

import (
	"fmt"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// mkinitramfs builds an image, and returns the list of what is in it. It is plain, as gunzip is slow under emulation.
func (s system) mkinitramfs(image string) string {
	s.t.Helper()
	return s.run(fmt.Sprintf("mkinitramfs -c gzip -l 1 -o %[1]s.gz %s; lsinitramfs %[1]s.gz; gunzip -f %[1]s.gz",
		image, s.release))
}

// bootInitramfsTools starts the node. A boot that fails ends it.
func bootInitramfsTools(t *testing.T, cmdline string) *labtest.Node {
	t.Helper()
	t.Cleanup(func() { dropSessions(t) })
	return labtest.PowerOn(t, "tools.img", "net.ifnames=0 systemd.show_status=error noresume "+cmdline)
}

// takeAllDown is a job. The system's own file names the root's target too.
const takeAllDown = "srpinit up; srpinit down; srpinit logout --all --force\n"

func TestInitramfsToolsOnInfiniBand(t *testing.T) {
	inLab(t, infiniBand, func(s system) {
		s.write("/etc/multipath.conf", "overrides {\n\tno_path_retry queue\n\tpath_grouping_policy multibus\n"+
			"\tpath_selector \"round-robin 0\"\n}\n")
		s.write("/etc/multipath/wwids", "/3"+strings.TrimPrefix(lun0WWID, "naa.")+"/\n")
		s.write("/etc/crypttab", "root_crypt UUID="+luksUUID+" none luks,initramfs\n")
		s.write("/etc/srpinit/config.yaml", "targets: [{name: same, address: '"+targetGUID+"'}]\n")
		// With that retry count, soft RoCE gives up as an adapter does. The late path must get the same sizes.
		s.write("/etc/srpinit/boot.yaml",
			"kernel: {tl_retry_count: 2, max_sect: 128, queue_size: 16}\ntargets: [{name: array, address: '"+targetGUID+"'}]\n")
		s.setJobs(map[string]string{"cable": `lsblk -nso TYPE $(findmnt -nvo SOURCE /) | grep mpath
			until [[ $(cat /sys/class/srp_remote_ports/*/fast_io_fail_tmo) == $'5\n5' ]]; do sleep 1; done
			` + takeAllDown + checkRoot + writeThroughAFault})
		s.write("/timers", "#!/bin/sh\necho TIMERS $(cat /sys/class/srp_remote_ports/*/fast_io_fail_tmo).; poweroff -ff\n")
		s.run("chmod +x /timers")
		s.mkinitramfs("/tools.img")
		s.keep("/tools.img")
		s.keepFileSystem()
	}, func() {
		const root = " root=/dev/mapper/node-root"
		lvmOnLUKS.store(t)
		passed := t.Run("late subnet manager", func(t *testing.T) {
			labtest.Run(t, "srplab", "opensm", "off")
			n := bootInitramfsTools(t, "init=/timers"+root)
			n.Expect("waiting: .*subnet manager")
			labtest.Run(t, "srplab", "opensm", "on")
			n.Expect("unlock disk")
			fmt.Fprintln(n.Keyboard, passphrase)
			n.Expect(`TIMERS 5 5\.`, "Power down") // before any service has run
		})
		check.That(t, passed, "the next boot needs the same image to work")
		labtest.On(t, "client", "while ibnetdiscover -l | grep -q "+nodeGUID+"; do sleep 0.2; done")
		t.Run("late path and pulled cable", func(t *testing.T) {
			const lowPort = "/sys/kernel/config/target/srpt/5054:00ff:fe00:0002/tpgt_1/enable"
			labtest.On(t, "target", "echo 0 >"+lowPort)
			n := bootInitramfsTools(t, "job=cable"+root)
			n.Expect("port is probably disabled", "unlock disk")
			labtest.On(t, "target", "echo 1 >"+lowPort)
			fmt.Fprintln(n.Keyboard, passphrase)
			n.Expect("root file system may need it", "2 of 2 paths", `Health: \S*ok`,
				`lvm\s+\S+ crypt\s+\S+ part\s+\S+ mpath\s+sd\w+ disk\s+sd\w+ disk`)
			lvmOnLUKS.wantToOutlastACable(t, n) // the one that the machine has booted through
		})
	})
}

// holdsNothing is a job. The root's daemon has no file of the root open, and sees no mount of it.
const holdsNothing = `for pid in $(pgrep -f ^@srpinit); do
		test "$(ls /proc/$pid/root | xargs)" = 'dev proc run sys'
		test -z "$(stat -Lc %d /proc/$pid/{exe,cwd,fd/*} 2>/dev/null | grep -x $(stat -c %d /))"
		echo DAEMON $pid
	done
	`

// klibcIP has no MTU, for which klibc has no field.
const klibcIP = "ip=192.0.2.4:::255.255.255.0::eth0:none"

func TestInitramfsToolsOnEthernet(t *testing.T) {
	inLab(t, ethernet, func(s system) {
		s.write("/etc/srpinit/boot.yaml", "")
		// Left alone, ifupdown would switch this interface off at shutdown.
		s.write("/etc/network/interfaces", "auto eth0\niface eth0 inet manual\n\tdown ip link set eth0 down\n")
		s.run("systemctl enable networking systemd-networkd")
		s.setJobs(map[string]string{
			"check": checkRoot + holdsNothing + killDaemon +
				"for unit in networking systemd-networkd srpinit-root; do systemctl is-active $unit; done",
			"lease": checkRoot + "cat /run/systemd/network/00-srpinit-eth0.network",
		})
		s.run("cp /usr/bin/srpinit /srpinit")
		s.keep("/srpinit")
		s.mkinitramfs("/tools.img")
		s.keep("/tools.img")
		s.keepFileSystem()
	}, func() {
		plain.store(t)
		t.Run("userspace session", func(t *testing.T) {
			// The last interface is missing, which must not stop the boot.
			n := bootInitramfsTools(t,
				"job=check "+klibcIP+" ip=198.51.100.4:::255.255.255.0::eth1:none srp.target="+openTarget+" root=UUID="+rootUUID)
			n.Expect(lun0WWID, `Health: \S*ok`, `ublkb0p1 part`, "DAEMON", "DAEMON")
			n.WantPowerOff()
			plain.wantClean(t)
		})
		t.Run("DHCP root path", func(t *testing.T) {
			target := labtest.Command(t, "./srpinit", "target", "--listen", "192.0.2.1", "--id-ext", "a1", "--ioc-guid", "a2",
				"root.ext4")
			check.NoError(t, target.Start())
			t.Cleanup(func() {
				_ = target.Process.Kill()
				_ = target.Wait()
			})
			labtest.ServeDHCP(t, "--dhcp-option=option:root-path,ib_srp::::00000000000000000000ffffc0000201::a2:0:a1:a2")
			n := bootInitramfsTools(t, "job=lease root=dhcp srp.frontend=nbd")
			n.Expect(`Health: \S*ok`, "nbd0 disk", "DHCP=ipv4")
			n.WantPowerOff()
		})
		t.Run("refused", func(t *testing.T) {
			n := bootInitramfsTools(t, klibcIP+" srp.target=192.0.2.22:5555 srp.timeout=5 root=LABEL=x")
			n.Expect("(refused|rejected)", "report of srpinit doctor", "has not attached the SRP disks", "Rebooting")
		})
	})
}

func TestInitramfsToolsTakesSrpinitOnlyWhenAsked(t *testing.T) {
	s := newSystem(t, t.TempDir())
	s.write("/etc/srpinit/config.yaml", "targets: [data.example]")
	files := s.mkinitramfs("/other.img")
	for _, name := range []string{"bin/srpinit", "etc/srpinit", "ib_srp.ko", "srpinit.rules"} {
		check.That(t, !strings.Contains(files, name), "the image of another machine has %s", name)
	}

	// A machine that has booted from SRP needs no file.
	s.write("/etc/initramfs-tools/conf.d/few", "MODULES=list\n")
	files = s.run("mkdir /run/srpinit; touch /run/srpinit/boot-root.json; mkinitramfs -c gzip -l 1 -o /srp.img " +
		s.release + "; lsinitramfs /srp.img")
	labtest.WantText(t, files, "bin/srpinit", "mlx4_ib.ko", "mlx5_ib.ko", "bnxt_re.ko", "ib_umad.ko", "virtio_net.ko",
		"-srpinit.rules", "usr/bin/stat")
	check.That(t, !strings.Contains(files, "config.yaml"), "the boot would wait for the system's other targets")

	s.write("/etc/srpinit/rules", "a\n")
	s.write("/etc/srpinit/boot.yaml", "rules: rules\n")
	labtest.WantText(t, s.mkinitramfs("/srp.img"), "etc/srpinit/config.yaml", "etc/srpinit/rules")

	s.write("/etc/srpinit/boot.yaml", "tragets: [a]\n")
	labtest.WantText(t, s.run("! mkinitramfs -o /broken.img "+s.release+" 2>&1"), "boot.yaml:1")
}
