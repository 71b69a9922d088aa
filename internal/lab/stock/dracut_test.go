//go:build lab

package stock

import (
	"fmt"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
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
	return labtest.PowerOn(t, image,
		"net.ifnames=0 rd.shell=0 rd.emergency=poweroff "+cmdline, qemu...)
}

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
