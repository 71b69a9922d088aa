//go:build lab

package fabric

import (
	"testing"

	"github.com/srpinit/srpinit/internal/lab/guide"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// beginGuide gives a test a client with multipathd, and removes the config file that a guide writes.
func beginGuide(t *testing.T) {
	t.Helper()
	begin(t)
	startMultipathd(t, "")
	t.Cleanup(func() { on(t, "client", "rm -rf /etc/srpinit") })
}

// settle waits until udev and multipathd have caught up, as they do while a reader turns to the next step.
func settle(t *testing.T) {
	t.Helper()
	on(t, "client", udevadm+"settle; until multipathd show daemon | grep -q idle; do sleep 0.2; done")
}

func TestInfiniBandGuide(t *testing.T) {
	page := guide.Read(t, "../../../docs/start-infiniband.md")
	beginGuide(t)
	on(t, "target", "for n in 0 1; do fallocate -p -l 16M /run/guest/lun$n.img; done")

	page.Run("1. Let the target admit this host", "2. Find the target", "3. Set up multipathd")
	settle(t)
	page.Run("4. Log in")
	settle(t)
	page.Run("5. Make a file system", "6. Mount it from a config file")
	wantMap(t, "/mnt/data", 4)
	page.Run("7. Check the result", "Undo it all")
	wantNothingLeft(t)
}

func TestEverydayTasks(t *testing.T) {
	page := guide.Read(t, "../../../docs/tasks.md")
	addLUN(t, 2, 64, "5b1ab002")
	mapLUN2 := func() {
		on(t, "target", `for group in `+portGroups+`; do for acl in $group/acls/*; do
			[ -e $acl/lun_2/lun ] || ln -s $group/lun/lun_2 $acl/lun_2/lun; done; done`)
	}
	unmapLUN2 := func() { on(t, "target", "rm "+portGroups+"/acls/*/lun_2/lun") }
	t.Cleanup(mapLUN2) // as addLUN expects to find it
	unmapLUN2()

	// The page starts where the InfiniBand guide ends.
	beginGuide(t)
	format(t, 1, "data")
	reconfigure(t, "defaults {\n find_multipaths yes\n}\n"+queueForever)
	on(t, "client", "mkdir /etc/srpinit; cat >/etc/srpinit/config.yaml <<END\n"+
		"targets: [{name: array, address: "+targetGUID+"}]\n"+
		"mounts: [{source: WWID="+lun1WWID+", path: /mnt/data, options: noatime}]\nEND")
	srpinit(t, 0, "up")

	mapLUN2()
	page.Run("Add a LUN")
	settle(t)
	page.Run("Mount the new LUN")
	wantMap(t, "/mnt/logs", 4)

	on(t, "target", `truncate -s 128M /run/guest/lun2.img
		echo fd_dev_size=$((128 << 20)) >/sys/kernel/config/target/core/fileio_0/disk2/control`)
	page.Run("Grow a LUN")
	check.Equal(t, on(t, "client", "blockdev --getsize64 "+mountedOn(t, "/mnt/logs")), "134217728\n")

	settle(t)
	page.Run("Take a path out")
	wantMap(t, "/mnt/data", 2)
	on(t, "client", "echo written >/mnt/data/file; sync /mnt/data/file")
	page.Run("Put the path back")
	settle(t)
	wantMap(t, "/mnt/data", 4)

	page.Run("Remove a LUN")
	unmapLUN2()
	page.Run("Remove its devices", "Remove a target")
	wantNothingLeft(t)
}
