//go:build lab

package lab

import (
	"fmt"
	"sync"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// Scripts that use up what the client's /run has left.
const (
	fillBlocks = "mount -o remount,size=4m /run; ! cat /dev/zero >/run/filler/blocks 2>/dev/null\n"
	fillInodes = "mount -o remount,nr_inodes=256 /run; n=0; while : >/run/filler/$((n += 1)); do :; done 2>/dev/null\n"
)

// fillRun returns a function that frees the space again, as the end of the test also does.
func fillRun(t *testing.T, script string) (free func()) {
	t.Helper()
	free = sync.OnceFunc(func() { on(t, "client", "rm -r /run/filler; mount -o remount,size=50%,nr_inodes=200k /run") })
	t.Cleanup(free)
	on(t, "client", "mkdir /run/filler\n"+script+"if echo x >/run/filler/probe; then exit 1; fi 2>/dev/null")
	return free
}

// The old write's data is held up on its way to the second port. Only a successor
// that logs in plainly at that port closes its channel, so it must do that at every address.
func TestFailoverAndTakeoverWithAFullRun(t *testing.T) {
	const second = "203.0.113.2"
	const readResponses = "ip daddr " + second + " " + opcode + "0x0d-0x10 "
	onEachDriver(t, func(t *testing.T, driver driver) {
		d := driver.login(t, openTarget+" "+secondPort)
		older := random(4096)
		newer := random(4096)
		writeShared(t, "older", older)
		writeShared(t, "newer", newer)
		write := func(file string) string {
			const dd = "timeout 60 dd if=%s/%s of=%s bs=4k seek=9 oflag=direct,dsync"
			return fmt.Sprintf(dd, shared, file, d.LUNs[1].Device)
		}
		fillRun(t, fillBlocks)

		filter(t, "ip daddr 192.0.2.2 "+dropAll, "ip saddr 192.0.2.2 "+dropAll)
		await(t, "the failover", func() bool {
			s := d.status()
			return s.State == "running" && s.Address == secondPort
		})

		take := labtest.KeepPackets(t, second)
		dropped := filter(t, readResponses+"counter drop")
		on(t, "client", "rm -f /tmp/dd; (set +e; "+write("older")+"; echo exit $? >/tmp/dd) >/dev/null 2>&1 &")
		await(t, "the write's data", func() bool { return dropped()[1] > 0 })
		on(t, "client", "pid="+daemonPID+`; kill -STOP $pid
			while [ -n "$(grep -L '^State:.T' /proc/$pid/task/*/status)" ]; do sleep 0.05; done`)
		held := take(older)
		heal(t)
		on(t, "client", "kill -KILL "+daemonPID)
		wantText(t, on(t, "client", "until [ -s /tmp/dd ]; do sleep 0.1; done; cat /tmp/dd"), "exit 0")
		on(t, "client", write("newer"))
		wantStored(t, 1, 9*4096, newer)

		labtest.Deliver(t, "tap-second", held)
		inClient(t, 0, "list "+second) // it follows the released packets through the target
		on(t, "client", "dd of=/dev/null bs=4k count=1 iflag=direct if="+d.LUNs[1].Device)
		wantStored(t, 1, 9*4096, newer)
	})
}

func TestASessionIsManagedWithAFullRun(t *testing.T) {
	d := loginDevices(t, openTarget+" --lun 0")
	fillRun(t, fillBlocks)
	inClient(t, 0, "login --lun 1 "+openTarget+" "+secondPort, "Already logged in")
	inClient(t, 1, "login --initiator-ext 1 "+openTarget, "no space left on device", "Free some space")
	on(t, "client", "pid="+daemonPID+"; kill $pid; while [ -e /proc/$pid/fd/0 ]; do sleep 0.1; done")
	on(t, "client", "ls /run/srpinit/sessions/*.clean")
	inClient(t, 0, "rescan")
	inClient(t, 0, "status --check", "2 of 2 paths")
	on(t, "client", "dd if=/dev/urandom bs=4k count=1 oflag=direct,dsync of="+d.status().LUNs[1].Device)
	inClient(t, 0, "logout --all")
	check.Equal(t, on(t, "client", "ls /run/srpinit/sessions"), "")
}

func TestFirstLoginWithAFullRun(t *testing.T) {
	const makeLog = "rm /run/filler/{1,2}; mkdir /run/first; : >/run/first/daemon.log\n"
	for name, script := range map[string]string{
		"no blocks":           fillBlocks,
		"no inodes":           fillInodes,
		"room for only a log": fillBlocks + fillInodes + makeLog,
	} {
		t.Run(name, func(t *testing.T) {
			const dir = " --set run_dir=/run/first"
			t.Cleanup(func() { on(t, "client", clientProgram+" logout --all --force"+dir+"; rm -rf /run/first") })
			free := fillRun(t, script)
			inClient(t, 1, "login "+openTarget+dir, "no space left on device",
				"Free some space on the file system of /run/first")
			free()
			inClient(t, 0, "login "+openTarget+dir, "Logged in")
		})
	}
}
