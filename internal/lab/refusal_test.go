//go:build lab

package lab

import (
	"runtime"
	"strings"
	"syscall"
	"testing"
)

func wantExit(t *testing.T, want int, args []string, parts ...string) {
	t.Helper()
	out, code := try(t, program, args...)
	if code != want {
		t.Errorf("srpinit %q: exit %d, want %d\n%s", args, code, want, out)
	}
	wantText(t, out, parts...)
}

func TestSmokeList(t *testing.T) {
	wantExit(t, 0, []string{"list", "192.0.2.2", "2001:db8::2"},
		"192.0.2.2    "+targetGUID+"  "+targetGUID+"  0100   128    Linux SRP target",
		"2001:db8::2  "+targetGUID, "srpinit login 192.0.2.2:PORT", "srpinit login '[2001:db8::2]:PORT'")
}

func TestSmokeACL(t *testing.T) {
	wantExit(t, 4, loginArgs(guardedTarget), "probably missing from the target's ACL", "0x00010006", hostID)

	const id = "00000000000000ab505400fffe000001"
	wantExit(t, 4, loginArgs(guardedTarget, "--initiator-ext", "ab"), "0x"+id)
	run(t, "srplab", "allow", "0x"+id)
	a := attach(t, guardedTarget, "--initiator-ext", "ab")
	if s := a.Sessions[0]; s.InitiatorID != id || len(s.LUNs) != 1 {
		t.Errorf("session = %v, want initiator %s with one LUN", s, id)
	}
}

func TestRefusals(t *testing.T) {
	const silent = "192.0.2.99"
	ibCM := strings.TrimSpace(run(t, program, "list", "-c", "192.0.2.2"))
	wantExit(t, 4, loginArgs("192.0.2.2:5556"), "port is probably wrong", "reason 8", "tried 3 times")
	wantExit(t, 4, loginArgs(ibCM), "reason 8", "not a service ID: name it as 192.0.2.2:PORT")
	wantExit(t, 4, loginArgs("id_ext=1,ioc_guid="+targetGUID+",dest="+openTarget), "0x00010003",
		"no port with ID 0000000000000001"+targetGUID)
	wantExit(t, 4, loginArgs(guardedTarget, "--io-class", "ff00"), "0x505400fffe0000010000000000000000")
	wantExit(t, 3, loginArgs(openTarget, "--lun", "7"), "no disk at LUN 7")
	wantExit(t, 5, loginArgs(silent+":5555"), "no answer from "+silent+" after 7 attempts in 5.4s", "firewall")
	wantExit(t, 0, []string{"list", silent, "192.0.2.2", "--timeout", "2s"}, "discover "+silent, targetGUID)
	wantExit(t, 7, loginArgs(silent+":5555", openTarget, "--require-all", "--set", "mad.attempts=4"), "discover "+silent)
	wantExit(t, 2, loginArgs("192.0.2.1:5555"), "own address")

	attach(t, openTarget)
	wantExit(t, 6, []string{"list", "192.0.2.2"}, "UDP port 4791 is in use on 192.0.2.1")
	wantExit(t, 6, []string{"bench", openTarget6}, "would disconnect it")
	copyIn(t, 0, 4096)
}

func TestHostWithoutTarget(t *testing.T) {
	startKernelRDMA(t)
	wantExit(t, 3, []string{"list", "192.0.2.3"}, "no device management")
}

const portGroup = "/sys/kernel/config/target/srpt/5054:00ff:fe00:0002/tpgt_1"

func TestDisabledPort(t *testing.T) {
	a := attach(t, openTarget, "--set", "recovery.limit=1s")
	t.Cleanup(func() { on(t, "target", "echo 1 >"+portGroup+"/enable") })
	on(t, "target", "echo 0 >"+portGroup+"/enable") // this returns only after our DREP
	if code := a.wait(); code != 1 {
		t.Errorf("exit %d, want 1", code)
	}
	wantText(t, a.stderr.String(), "disconnected by the peer")
	wantExit(t, 4, loginArgs(openTarget), "0x00010001", "probably disabled", "tried 3 times")
}

func TestLoginAfterACrash(t *testing.T) {
	a := attach(t, openTarget)
	_ = a.Process.Kill()
	a.wait()
	attach(t, openTarget) // over a stale socket file, and a channel that the target still holds
	copyIn(t, 0, 1<<20)
}

func TestSilenceFailsIO(t *testing.T) {
	a := attach(t, openTarget, "--set", "path.timeout=5s")
	filter(t, "udp dport 4791 drop")
	if out, code := try(t, "nbdcopy", uri(1), "null:"); code == 0 {
		t.Errorf("nbdcopy read from a dead path:\n%s", out)
	}
	if code := a.wait(); code != 5 {
		t.Errorf("exit %d, want 5:\n%s", code, &a.stderr)
	}
}

func TestSmallerMTUAtTheTarget(t *testing.T) {
	on(t, "target", "ip link set eth0 mtu 1500")
	t.Cleanup(func() { on(t, "target", "ip link set eth0 mtu 9000") })
	out, code := try(t, program, loginArgs(openTarget, "--timeout", "5s")...)
	wantText(t, out, "scan for disks", "--set path.mtu=1024")
	if code == 0 {
		t.Error("the login succeeded")
	}
	attach(t, openTarget, "--set", "path.mtu=1024")
	copyIn(t, 0, 1<<20)
}

func TestInitiatorIDIsThatOfTheFirstPathEvenIfItIsDown(t *testing.T) {
	run(t, "sh", "-ec", `ip link add first address 02:00:00:00:00:77 type veth peer name void
		ip addr add 198.51.100.1/24 dev first; ip link set first up; ip link set void up`)
	t.Cleanup(func() { run(t, "ip", "link", "delete", "first") })
	wantID := func() {
		a := attach(t, "198.51.100.2:5555", openTarget, "--set", "mad.attempts=3")
		if got, want := a.Sessions[0].InitiatorID, "0000000000000000000000fffe000077"; got != want {
			t.Errorf("initiator ID = %s, want %s", got, want)
		}
		a.stop(t)
	}
	wantID()
	writeShared(t, "image", make([]byte, 512))
	start(t, new(struct{}), "target", "--listen", "198.51.100.1", "image") // now its port is taken, too
	wantID()
}

func TestHangUpLogsOut(t *testing.T) {
	dreps := filter(t, cmMessage+"0x16 counter")
	a := attach(t, openTarget)
	for range 20 { // a closing terminal sends more than one
		_ = a.Process.Signal(syscall.SIGHUP)
		runtime.Gosched()
	}
	if code := a.wait(); code != 0 || dreps()[0] == 0 {
		t.Errorf("exit %d after %d DREPs", code, dreps()[0])
	}
}
