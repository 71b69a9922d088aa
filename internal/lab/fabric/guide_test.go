//go:build lab

package fabric

import (
	"testing"

	"github.com/srpinit/srpinit/internal/lab/guide"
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

// continueGuide leaves the client as the InfiniBand guide does.
func continueGuide(t *testing.T) {
	t.Helper()
	beginGuide(t)
	format(t, 1, "data")
	reconfigure(t, "defaults {\n find_multipaths yes\n}\n"+queueForever)
	on(t, "client", "mkdir /etc/srpinit; cat >/etc/srpinit/config.yaml <<END\n"+
		"targets: [{name: array, address: "+targetGUID+"}]\n"+
		"mounts: [{source: WWID="+lun1WWID+", path: /mnt/data, options: noatime}]\nEND")
	srpinit(t, 0, "up")
	settle(t)
}

func TestRemoveATarget(t *testing.T) {
	page := guide.Read(t, "../../../docs/tasks.md")
	continueGuide(t)
	page.Run("Remove a target")
	wantNothingLeft(t)
}
