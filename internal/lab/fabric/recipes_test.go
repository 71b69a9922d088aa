//go:build lab

package fabric

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/guide"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// TestRecipes runs the page of recipes while fio verifies on /mnt/data.
func TestRecipes(t *testing.T) {
	page := guide.Read(t, "../../../docs/recipes.md")
	addLUN(t, 2, 64, "5b1ab002")
	t.Cleanup(func() { mapSpareLUN(t) }) // as addLUN expects to find it
	unmapSpareLUN(t)
	continueGuide(t)
	on(t, "client", strings.ReplaceAll(job, "/mnt/a/", "/mnt/data/"))
	t.Cleanup(func() { on(t, "client", stopRecipeJob) })
	awaitPass(t)

	followLUNRecipes(t, page)
	startDaemon(t, "--metrics 127.0.0.1:9479")
	followPortRecipes(t, page)

	plug := pull(t, clientHigh)
	on(t, "client", "until grep -q DOWN /sys/class/infiniband/softib1/ports/1/state; do sleep 0.1; done")
	page.Run("What to alert on")
	plug()
	awaitPass(t)
	check.Equal(t, on(t, "client", stopRecipeJob), "0\n")
}

// stopRecipeJob ends the job, and prints its exit code.
const stopRecipeJob = "touch /tmp/stop; until [ -s /tmp/job.exit ]; do sleep 0.2; done; cat /tmp/job.exit"

func mapSpareLUN(t *testing.T) {
	t.Helper()
	on(t, "target", `for group in `+portGroups+`; do for acl in $group/acls/*; do
		[ -e $acl/lun_2/lun ] || ln -s $group/lun/lun_2 $acl/lun_2/lun; done; done`)
}

func unmapSpareLUN(t *testing.T) {
	t.Helper()
	on(t, "target", "rm "+portGroups+"/acls/*/lun_2/lun")
}

func followLUNRecipes(t *testing.T, page *guide.Page) {
	t.Helper()
	mapSpareLUN(t)
	page.Run("Add a LUN")
	settle(t)
	page.Run("Mount the new LUN")
	wantMap(t, "/mnt/logs", 4)

	on(t, "target", `truncate -s 128M /run/guest/lun2.img
		echo fd_dev_size=$((128 << 20)) >/sys/kernel/config/target/core/fileio_0/disk2/control`)
	page.Run("Grow a LUN")
	check.Equal(t, on(t, "client", "blockdev --getsize64 "+mountedOn(t, "/mnt/logs")), "134217728\n")

	settle(t)
	page.Run("Retire a LUN")
	check.Equal(t, on(t, "client", "ls /sys/class/scsi_device /dev/mapper | grep -E ':2$|5b1ab002' || true"), "")
	unmapSpareLUN(t)
	srpinit(t, 0, "status --check")
	awaitPass(t)
}

func followPortRecipes(t *testing.T, page *guide.Page) {
	t.Helper()
	page.Run("Drain a port")
	wantMap(t, "/mnt/data", 2)
	restart := disable(t, "0102")
	awaitPass(t)
	restart()
	wantMap(t, "/mnt/data", 2)
	page.Run("Put the port back")
	wantMap(t, "/mnt/data", 4)

	page.Run("Replace a cable")
	wantMap(t, "/mnt/data", 4)
	awaitPass(t)
}
