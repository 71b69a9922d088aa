//go:build lab

package stock

import (
	"fmt"
	"regexp"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// Options of dracut.
const (
	withModule     = "--add srpinit"
	withoutSystemd = " --omit 'systemd systemd-initrd dracut-systemd network-manager' --add network-legacy"
)

// dracut builds a generic image, and returns the list of what is in it.
func (s system) dracut(image, options string) string {
	s.t.Helper()
	return s.run(fmt.Sprintf("dracut --no-hostonly --no-compress --no-early-microcode %s %s %s; lsinitrd %[2]s",
		options, image, s.release))
}

// bootDracut starts the node. A boot that fails powers it off.
func bootDracut(t *testing.T, image, cmdline string, qemu ...string) *labtest.Node {
	t.Helper()
	t.Cleanup(func() { dropSessions(t) })
	return labtest.PowerOn(t, image, "net.ifnames=0 rd.shell=0 rd.emergency=poweroff "+cmdline, qemu...)
}

// printModulesWords is a job. dracut prints the words of the modules that it would put in an image.
// The boot's record is hidden, so that dracut must recognise the disk.
const printModulesWords = `mv /run/srpinit/boot-root.json /run; echo WORDS $(dracut --print-cmdline --no-hostonly)
	mv /run/boot-root.json /run/srpinit
	`

func TestDracutOnInfiniBand(t *testing.T) {
	inLab(t, infiniBand, func(s system) {
		s.useMultipath()
		s.setJobs(map[string]string{
			"check": checkRoot,
			"cable": checkRoot + writeThroughAFault,
		})
		s.dracut("/systemd.img", withModule)
		s.keep("/systemd.img")
		s.dracut("/shell.img", withModule+withoutSystemd)
		s.keep("/shell.img")
		s.keepFileSystem()
	}, func() {
		plain.store(t)
		boot := func(t *testing.T, image, cmdline string, qemu ...string) *labtest.Node {
			t.Helper()
			labtest.On(t, "client", "while ibnetdiscover -l | grep -q "+nodeGUID+"; do sleep 0.2; done")
			return bootDracut(t, image, cmdline, qemu...)
		}
		t.Run("sBFT without systemd", func(t *testing.T) {
			const initiator = "1111222233334444" + nodeGUID
			table := labtest.SBFT{
				InitiatorID: initiator, TargetID: targetGUID + targetGUID, SGID: "fe80000000000000" + nodeGUID,
				DGID: highGID, ServiceID: targetGUID,
			}
			n := boot(t, "shell.img", "job=check root=UUID="+rootUUID, table.Options(t)...)
			n.Expect(lun0WWID, `Health: \S*ok`, `part\s+\S+ mpath\s+sd`)
			n.WantPowerOff()
			plain.wantClean(t)
		})
		// This is last, as the cable stays out. The shutdown too has a dead path.
		t.Run("late subnet manager and pulled cable", func(t *testing.T) {
			labtest.Run(t, "srplab", "opensm", "off")
			// With that retry count, soft RoCE gives up as an adapter does.
			n := boot(t, "systemd.img",
				"job=cable root=UUID="+rootUUID+" srp.target="+targetGUID+" srp.kernel.tl_retry_count=2")
			n.Expect("waiting: .*subnet manager")
			labtest.Run(t, "srplab", "opensm", "on")
			n.Expect("2 of 2 paths", `Health: \S*ok`, `part\s+\S+ mpath\s+sd\w+ disk\s+sd\w+ disk`)
			plain.wantToOutlastACable(t, n)
		})
	})
}

func TestDracutOnEthernetUnderLVMOnLUKS(t *testing.T) {
	inLab(t, ethernet, func(s system) {
		s.setJobs(map[string]string{
			"check": checkRoot + killDaemon + printModulesWords +
				"systemctl is-active NetworkManager; systemctl is-active srpinit",
		})
		s.run("systemctl enable NetworkManager srpinit")
		// At shutdown, the system unpacks this image and returns to it. It has only what is then used, to be quick.
		// It must be compressed, or it would be skipped as microcode.
		s.dracut("/shutdown.img", "--no-kernel --modules 'dash base shutdown dm' --omit ifcfg")
		s.run("gzip -1 </shutdown.img >/boot/initrd.img-" + s.release + "; rm /shutdown.img")
		s.dracut("/systemd.img", withModule)
		s.keep("/systemd.img")
		s.keepFileSystem()
	}, func() {
		lvmOnLUKS.store(t)
		n := bootDracut(t, "systemd.img", "job=check "+nodeIP+" srp.target="+openTarget+
			" rd.luks.uuid="+luksUUID+" rd.lvm.lv="+rootVolume+" root=/dev/"+rootVolume)
		n.Expect("passphrase for")
		fmt.Fprintln(n.Keyboard, passphrase)
		n.Expect(lun0WWID, `Health: \S*ok`, `lvm\s+\S+ crypt\s+ublkb0p1 part`)
		n.WantPowerOff()
		labtest.WantText(t, n.Screen(), "Unmounted /oldroot.")
		if !regexp.MustCompile("WORDS .*srp.target=").MatchString(n.Screen()) {
			t.Error("the next image would lack the module")
		}
		lvmOnLUKS.wantClean(t)
	})
}

func TestDracutOnEthernet(t *testing.T) {
	inLab(t, ethernet, func(s system) {
		s.setJobs(map[string]string{"check": checkRoot + killDaemon})
		s.dracut("/systemd.img", withModule+" --omit multipath")
		s.keep("/systemd.img")
		s.run("cp /usr/bin/srpinit /srpinit")
		s.keep("/srpinit")
		s.dracut("/shell.img", withModule+withoutSystemd)
		s.keep("/shell.img")
		s.keepFileSystem()
	}, func() {
		// Linux's target takes no root path on Ethernet, so this is srpinit's own.
		const path = "ib_srp::::00000000000000000000ffffc0000201::00000000000000a2:0:00000000000000a1:00000000000000a2"
		boot := func(t *testing.T, image, cmdline, disk string) {
			t.Helper()
			target := labtest.Command(t, "./srpinit", "target", "--listen", "192.0.2.1", "--id-ext", "a1", "--ioc-guid", "a2",
				"root.ext4")
			check.NoError(t, target.Start())
			t.Cleanup(func() {
				_ = target.Process.Kill()
				_ = target.Wait()
			})
			n := bootDracut(t, image, "job=check "+cmdline)
			n.Expect(`Health: \S*ok`, disk+" disk")
			n.WantPowerOff()
			wantCleanReport(t, labtest.Run(t, "sh", "-ec", "fs=root.ext4\n"+inspect))
		}
		t.Run("root path", func(t *testing.T) { boot(t, "systemd.img", nodeIP+" root="+path, "ublkb0") })
		t.Run("DHCP and NBD without systemd", func(t *testing.T) {
			labtest.ServeDHCP(t, "--dhcp-option=option:root-path,"+path)
			boot(t, "shell.img", "srp.frontend=nbd ip=dhcp netroot=dhcp root=UUID="+rootUUID, "nbd0")
		})
		t.Run("refused", func(t *testing.T) {
			n := bootDracut(t, "systemd.img", nodeIP+" srp.target=192.0.2.22:5555 srp.timeout=5 rd.retry=30 root=LABEL=x")
			n.Expect("(refused|rejected)", "report of srpinit doctor", "has not attached the SRP disks")
		})
	})
}
