//go:build lab

package lab

import (
	"strings"
	"testing"
)

// labFile names the target with some LUNs, and mounts LUN 1.
func labFile(luns string) string {
	return "targets: [{name: lab, address: '" + openTarget + "', luns: " + luns + "}]\n" +
		"mounts: [{source: WWID=" + lun1WWID + ", path: /mnt/a}]\n"
}

func TestUpAppliesChangesAndNamesADeadMount(t *testing.T) {
	withEachDevice(t, func(t *testing.T, _ string) {
		format(t)
		both := func(code int, file, planned, done string) {
			t.Helper()
			writeShared(t, "config.yaml", []byte(file))
			inClient(t, code, "up --dry-run --config "+shared+"/config.yaml", planned)
			t.Log(inClient(t, code, "up --config "+shared+"/config.yaml", done))
		}
		config := configure(t, labFile("[0, 1]"))
		inClient(t, 0, "up"+config)
		both(0, labFile("[1]"), "would retire", "retired")
		both(0, labFile("[0, 1]"), "would attach", "attached")
		both(6, labFile("[0]"), "/mnt/a", "cannot retire LUN 1")
		deny := "deny: [{ioc_guid: " + targetGUID + "}]\n"
		both(6, labFile("[0, 1]")+deny, "but it stays", "but it stays")
		both(0, labFile("[0, 1]"), "already up", "already up")

		device := strings.TrimSpace(on(t, "client", "basename $(findmnt -no SOURCE /mnt/a)"))
		on(t, "client", "mount -o remount,errors=remount-ro /mnt/a; echo test >/sys/fs/ext4/"+device+"/trigger_fs_error")
		both(1, labFile("[0, 1]"), "is dead", "is dead")

		both(3, strings.Split(labFile("[0, 1]"), "mounts")[0]+deny, "would log out", "logged out")
		wantNoDevice(t)
	})
}

func TestUpFailsWhileItsSessionIsDown(t *testing.T) {
	format(t)
	config := configure(t, labFile("[1]"))
	inClient(t, 0, "up"+config)
	filter(t, "udp dport 4791 drop")
	await(t, "the loss", func() bool {
		_, code := try(t, "srplab", "on", "client", clientProgram+" status --check")
		return code != 0
	})
	t.Log(inClient(t, 5, "up --timeout 8s"+config, "failed"))
	heal(t)
	t.Log(inClient(t, 0, "up"+config, "already up"))
}
