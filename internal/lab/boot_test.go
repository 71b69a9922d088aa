//go:build lab

package lab

import (
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const smallRoot = 48 // MiB

// killDaemon has the root's daemon die while none of the root is cached, and then needs the root.
const killDaemon = `old=$(cat /run/srpinit/daemon.lock); sync; echo 3 >/proc/sys/vm/drop_caches; kill -9 $old
	cat /bin/srpinit >/dev/null; test $(cat /run/srpinit/daemon.lock) != $old
	`

// usualScheduling checks that no thread has kept the boot's policy or its coarse timers, nor init its low priority.
const usualScheduling = `test -z "$(cat /proc/[0-9]*/task/*/stat | awk '$41 == 3')"
	test $(awk '{print $19}' /proc/1/stat) = 0
	for task in /proc/1 /proc/$(cat /run/srpinit/daemon.lock)/task/*; do
		test "$(cat /proc/${task##*/}/timerslack_ns)" != 4000000
	done
	`

func storeRoot(t testing.TB, job string) (token string) {
	t.Helper()
	token = busyboxRoot(t, job)
	makeDisk(t, smallRoot)
	store(t, 0, "root.img")
	return token
}

func TestSmokeBootOnTheUserspacePath(t *testing.T) {
	token := storeRoot(t, usualScheduling+killDaemon+"/bin/srpinit status --check; "+
		"/bin/srpinit logout --all || echo logout exits with $?; hostname")
	n := powerOn(t, image(t), nodeIP+"srp.target="+openTarget+nodeRoot)
	n.Expect("REAL INIT", lun0WWID+` +/dev/(nbd|ublkb)0 +on /\s`, "running", `Health: \S*ok`, "is mounted or held",
		"logout exits with 6", "node")
	n.WantPowerOff()
	wantCleanLUN(t, smallRoot, token)
}

func TestSmokeTheImageNeedsOnlyASmallBinary(t *testing.T) {
	binary := run(t, "cpio", "--quiet", "-i", "--to-stdout", "-F", image(t), "bin/srpinit")
	check.That(t, len(binary) > 1e6 && len(binary) < 16e6, "it has %d bytes", len(binary))
	t.Logf("it has %d bytes", len(binary))
	others := run(t, "sh", "-c",
		`cpio --quiet -tvF "$0" | awk '/^-/ {print $NF}' | grep -v '^lib/modules/\|^lib/firmware/\|^etc/'`, image(t))
	check.Equal(t, others, "bin/srpinit\n")
}

func TestBootOnTheKernelPath(t *testing.T) {
	token := storeRoot(t, "/bin/srpinit status --check; test ! -e /run/srpinit/daemon.lock; cd /sys/module; "+
		"echo $(cat ib_srp/parameters/cmd_sg_entries scsi_mod/parameters/max_luns) $TERM $1")
	n := powerOn(t, image(t),
		nodeIP+"srp.rxe=eth0 ib_srp.cmd_sg_entries=33 scsi_mod.max_luns=44 TERM=vt220 PATH=/bin srp.target="+openTarget+
			" root=boot/0-part1 rootfstype=ext4 rootflags=noatime rw init=/bin/script splash")
	n.Expect("REAL INIT", lun0WWID+` +/dev/sd`, "rxe0:1 .*running", `Health: \S*ok`, `\n33 44 vt220 splash`)
	n.WantPowerOff()
	wantCleanLUN(t, smallRoot, token)
}

func TestBootWaitsForALateTarget(t *testing.T) {
	token := storeRoot(t, "true")
	filter(t, "udp dport 4791 drop")
	n := powerOn(t, image(t), nodeIP+"ip=eth7:dhcp srp.target="+openTarget+" rw")
	n.Expect("there is no interface eth7", "continuing, although", "waiting: ")
	run(t, "sleep", "15") // the fault's length
	heal(t)
	n.Expect("no answer from 192.0.2.2", "REAL INIT")
	n.WantPowerOff()
	wantCleanLUN(t, smallRoot, token)
}

func TestBootGivesTheVerdictAndKeepsTrying(t *testing.T) {
	token := storeRoot(t, "true")
	n := powerOn(t, image(t), nodeIP+"srp.timeout=5 srp.initiator_ext=b007 srp.target="+guardedTarget+nodeRoot)
	id := n.Expect("report of srpinit doctor", `login +failed`, `0x(0+b007[0-9a-f]{16})`)[1]
	n.Expect("Trying again")
	run(t, "srplab", "allow", id)
	n.WantPowerOff()
	wantCleanLUN(t, smallRoot, token)
}

func TestBootSurvivesBadInputAndOffersAShell(t *testing.T) {
	n := powerOn(t, image(t, "-s"), `srp.target=`+openTarget+` list root="`)
	n.Expect("the quote in .* is not closed", "Press Enter for a shell")
	_, err := io.WriteString(n.Keyboard, "\n")
	check.NoError(t, err)
	n.Expect(`\$ `)
	_, err = io.WriteString(n.Keyboard, "cat /proc/1/cmdline /proc/version\r")
	check.NoError(t, err)
	n.Expect("/init.*Linux version")
}

func TestBootLeavesARootAloneWhoseInitDoesNotStart(t *testing.T) {
	token := busyboxRoot(t, "")
	writeShared(t, "root/token", []byte(token))
	makeDisk(t, smallRoot)
	store(t, 0, "root.img")
	n := powerOn(t, image(t), nodeIP+"srp.target="+openTarget+nodeRoot+" rootflags=noexec")
	n.Expect("init does not start: /sbin/init: permission denied", "reset the machine")
	wantCleanLUN(t, smallRoot, token)
	check.That(t, !regexp.MustCompile("(?i)trying again|Kernel panic").MatchString(n.Screen()), "it has not stayed put")
}

func serveRoot(t *testing.T, job string) (token string) {
	token = busyboxRoot(t, job)
	makeDisk(t, smallRoot)
	start(t, new(struct{}), "target", "--listen", "192.0.2.1", "--id-ext", "a1", "--ioc-guid", "a2", "root.img")
	return token
}

func TestBootFromAnSBFT(t *testing.T) {
	const initiator = "1111222233334444aaaabbbbccccdddd"
	token := serveRoot(t, "/bin/srpinit status --json")
	const v4 = "00000000000000000000ffffc00002"
	table := labtest.SBFT{
		InitiatorID: initiator, TargetID: "00000000000000a100000000000000a2", SGID: v4 + "04", DGID: v4 + "01",
		ServiceID: "00000000000000a2",
	}
	n := powerOn(t, image(t), nodeIP+"rw", table.Options(t)...)
	n.Expect("REAL INIT", `"initiator_id": "`+initiator)
	n.WantPowerOff()
	wantCleanRoot(t, "root.img", token)
}

func TestBootFromADHCPRootPath(t *testing.T) {
	token := serveRoot(t, "hostname; cat /sys/class/net/eth0/mtu")
	n := powerOn(t, image(t), "rw")
	n.Expect("waiting: no DHCP server answers on eth0")
	labtest.ServeDHCP(t, "--dhcp-option=option:root-path,"+
		"ib_srp::::00000000000000000000ffffc0000201::00000000000000a2:0:00000000000000a1:00000000000000a2")
	n.Expect("REAL INIT", `leased\s+9000`)
	n.WantPowerOff()
	wantCleanRoot(t, "root.img", token)
}

func TestBootUnderAnotherInitFromAConfigFile(t *testing.T) {
	storeRoot(t, "")
	writeShared(t, "image.yaml", []byte("targets: ['"+openTarget+"']\nmounts: [{source: PARTLABEL=root, path: /mnt}]"))
	n := powerOn(t, image(t, "-s", "-u", "boot", "-c", "image.yaml"), nodeIP)
	n.Expect(`mount /mnt +mounted`, `\$ `)
	_, err := io.WriteString(n.Keyboard, "ls /mnt/bin\r")
	check.NoError(t, err)
	n.Expect("busybox")
}

// The first stage is LinuxBoot's: u-root's init. The kernel on the LUN boots its root from there, too.
func TestBootByKexec(t *testing.T) {
	const target = "srp.initiator_ext=ec srp.target=" + openTarget // an ID that no other guest has left a session of
	token := busyboxRoot(t, "cat /proc/cmdline")
	run(t, "sh", "-ec", `mkdir -p root/boot/grub; cp "$0"/vmlinuz root/boot; gzip -1 <"$1" >root/boot/initrd`, cache(t),
		image(t))
	writeShared(t, "root/boot/grub/grub.cfg",
		[]byte("menuentry 'On the LUN' {\nlinux /boot/vmlinuz console=ttyS0 quiet cryptomgr.notests second "+
			nodeIP+target+nodeRoot+"\ninitrd /boot/initrd\n}\n"))
	makeDisk(t, 2*smallRoot)
	store(t, 0, "root.img")
	evictions := watchTarget(t, "Relogin") // as the target calls that of a session that was left open
	n := powerOn(t, image(t, "-u", "boot --kexec"), nodeIP+target)
	n.Expect("loaded On the LUN", "starting the kernel", "switching root", " second ")
	n.WantPowerOff()
	wantCleanLUN(t, 2*smallRoot, token)
	check.Equal(t, evictions(), "0")
}

const debianRoot = 400 // MiB

// debianRootWith fills the directory root. Its systemd runs job, and then powers off.
func debianRootWith(t *testing.T, job string) {
	t.Helper()
	run(t, "sh", "-ec", `rm -rf root; cp -a "$0"/debian root; mkdir root/etc/srpinit
		printf '[Unit]\nAfter=multi-user.target remote-fs.target\nSuccessAction=poweroff\nFailureAction=poweroff
			[Service]\nType=oneshot\nExecStart=sh -e /job\nStandardOutput=tty\n[Install]\nWantedBy=graphical.target\n' \
			>root/etc/systemd/system/job.service
		systemctl --root=root enable job; systemctl --root=root mask getty.target`, cache(t))
	writeShared(t, "root/job", []byte(job))
}

// storeDebian puts a root on LUN 0 that runs job, checks the units and the health, and writes a token to a file.
// It has networkd ready to replace the address.
func storeDebian(t *testing.T, target, job string) (token string) {
	t.Helper()
	token = fmt.Sprintf("%x", random(8))
	debianRootWith(t, job+"for unit in srpinit srpinit-up systemd-networkd; do systemctl is-active $unit; done; "+
		"srpinit status --check; echo "+token+" >/token; echo JOB DONE")
	units, _ := filepath.Abs("../../packaging")
	run(t, "sh", "-ec", `cp srpinit root/usr/bin; cp "$0"/*.service root/etc/systemd/system
		cp "$0"/udev/*.rules root/etc/udev/rules.d
		printf '[Match]\nType=ether\n[Network]\nAddress=198.18.0.4/24\n' >root/etc/systemd/network/50-other.network
		echo 'targets: [{address: "`+target+`", luns: 0}]' >root/etc/srpinit/config.yaml
		systemctl --root=root enable srpinit srpinit-up systemd-networkd`, units)
	makeDisk(t, debianRoot)
	store(t, 0, "root.img")
	return token
}

// rootHasItsNames checks that udev has named a disk that is older than udev itself.
const rootHasItsNames = `udevadm settle; root=$(findmnt -no SOURCE /); test $root -ef /dev/disk/by-partlabel/root
	test $root -ef /dev/disk/by-id/wwn-0x60014055b1ab00000000000000000000-part1
	`

// systemd kills every process that it can before it powers off.
func TestBootDebian(t *testing.T) {
	for name, option := range map[string]string{"userspace": "", "kernel": "srp.rxe=eth0 "} {
		t.Run(name, func(t *testing.T) {
			job := "srpinit up --config /dev/null\n"
			if option == "" {
				job += rootHasItsNames + killDaemon
			}
			token := storeDebian(t, openTarget, job)
			n := powerOn(t, image(t), nodeIP+option+"srp.target="+openTarget+nodeRoot+" systemd.show_status=error")
			n.Expect("switching root", `(\bactive\s+){3}`, lun0WWID, "running", `Health: \S*ok`)
			n.WantPowerOff()
			wantCleanLUN(t, debianRoot, token)
		})
	}
}
