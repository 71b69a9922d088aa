//go:build lab

package lab

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	// sameTargetPort is another address of the port that has openTarget.
	sameTargetPort = "192.0.2.12:5555"
	fourAddresses  = openTarget + " " + sameTargetPort + " " + secondPort + " " + guardedTarget
)

// countLogged returns how many lines of the client's daemon match a pattern.
func countLogged(t *testing.T, pattern string) int {
	t.Helper()
	out := on(t, "client", "grep -c '"+pattern+"' /run/srpinit/daemon.log || true")
	n, err := strconv.Atoi(strings.TrimSpace(out))
	check.NoError(t, err)
	return n
}

// awaitBriefly polls for a condition that one round of probes brings about.
func awaitBriefly(t *testing.T, what string, holds func() bool) {
	t.Helper()
	deadline := time.Now().Add(45 * time.Second)
	await(t, what, func() bool {
		check.That(t, time.Now().Before(deadline), "gave up waiting for %s", what)
		return holds()
	})
}

// awaitLogged returns a function that waits for one more line with a pattern than there is now.
func awaitLogged(t *testing.T, pattern string) func() {
	t.Helper()
	before := countLogged(t, pattern)
	return func() {
		t.Helper()
		awaitBriefly(t, "the log line "+pattern, func() bool { return countLogged(t, pattern) > before })
	}
}

// wantReport runs srpinit in the client, and lets the test go on if that is not as expected.
// Line breaks and runs of blanks in its output count as one blank.
func wantReport(t *testing.T, want int, args string, parts ...string) {
	t.Helper()
	start := time.Now()
	out, code := try(t, "srplab", "on", "client", clientProgram+" "+args)
	t.Logf("%s took %v:\n%s", args, time.Since(start), out)
	if code != want {
		t.Errorf("it exited with %d, want %d", code, want)
	}
	wantText(t, strings.Join(strings.Fields(out), " "), parts...)
}

func wantCheck(t *testing.T, want int, parts ...string) {
	t.Helper()
	wantReport(t, want, "status --check", parts...)
}

// The target's log is the witness that no login and no probe closes a channel.
func TestPathsShowTheirCondition(t *testing.T) {
	d := driver("ublk").login(t, fourAddresses+" --lun 0")
	evictions := watchTarget(t, "closed existing channel")
	finish := d.startFio(0, 16, "--rate=,512k")
	wantReport(t, 4, "doctor "+guardedTarget, "login failed", "missing from the target's ACL")
	wantReport(t, 0, "doctor "+sameTargetPort, "LUNs ok", "admits it too", "arrive in both directions")
	for range 2 {
		wantCheck(t, 1, "3 of 4 paths", "refused", "no ACL")
	}
	check.Equal(t, countLogged(t, "refuses logins.*"+guardedTarget), 1)

	filter(t, "ip daddr 203.0.113.2 "+dropAll)
	wantCheck(t, 1, "2 of 4 paths", "unreachable")
	returned := awaitLogged(t, "works again.*"+secondPort)
	heal(t)
	wantCheck(t, 1, "3 of 4 paths")
	returned()
	finish()
	check.Equal(t, d.status().Reconnects, 1)
	check.Equal(t, evictions(), "0")
}

func TestRefusedSessionSaysWhy(t *testing.T) {
	d := driver("ublk").login(t, openTarget+" --lun 0")
	const refusal = "refuses logins.*0x00010001"
	before := countLogged(t, refusal)
	t.Cleanup(func() { try(t, "srplab", "on", "target", "echo 1 >"+portGroup+"/enable") })
	attempts := watchTarget(t, "Received SRP_LOGIN_REQ")
	setPort(t, 0)
	awaitBriefly(t, "ten logins", func() bool {
		n, _ := strconv.Atoi(attempts())
		return n >= 10
	})
	wantCheck(t, 1, "probably disabled")
	check.Equal(t, countLogged(t, refusal), before+1)
	returned := awaitLogged(t, "logged in again.*down=")
	setPort(t, 1)
	returned()
	check.Equal(t, d.status().State, "running")
}

const (
	largeFromTarget = "ip saddr 192.0.2.2 ip length > 1500 " + dropAll
	largeToTarget   = "ip daddr 192.0.2.2 ip length > 1500 " + dropAll
	// shortTimers make a command that hangs cost a channel every few seconds.
	shortTimers = " --set command_timeout=3s --set recovery.abort_timeout=1s"
)

func TestLargePacketsVanish(t *testing.T) {
	for _, tc := range []struct{ name, rule, text, dd string }{
		{"inbound", largeFromTarget, "large ones from the target are lost", "of=/dev/null iflag=direct if="},
		{"outbound", largeToTarget, "large ones to the target are lost", "if=/dev/zero oflag=direct seek=64 of="},
	} {
		t.Run(tc.name, func(t *testing.T) {
			filter(t, tc.rule)
			wantReport(t, 5, "doctor "+openTarget, "MTU failed", tc.text, "path.mtu=1024")
			heal(t)
			d := driver("ublk").login(t, openTarget+" --lun 0"+shortTimers)
			noticed := awaitLogged(t, tc.text)
			filter(t, tc.rule)
			on(t, "client", "rm -f /tmp/dd.end; (set +e; dd bs=64k count=1 "+tc.dd+d.LUNs[0].Device+
				"; echo exit $? >/tmp/dd.end) >/dev/null 2>&1 &")
			noticed()
			reconnects := d.status().Reconnects
			awaitBriefly(t, "a reconnect", func() bool { return d.status().Reconnects > reconnects })
			wantCheck(t, 1, tc.text, "path.mtu=1024")
			wantReport(t, 1, "doctor "+openTarget, "MTU failed", tc.text)
			heal(t)
			wantText(t, on(t, "client", "until [ -s /tmp/dd.end ]; do sleep 0.1; done; cat /tmp/dd.end"), "exit 0")
			awaitBriefly(t, "the end of the trouble", func() bool {
				_, code := try(t, "srplab", "on", "client", clientProgram+" status --check")
				return code == 0
			})
		})
	}
}

func TestSessionLeavesAPathThatLosesLargePackets(t *testing.T) {
	d := driver("ublk").login(t, openTarget+" "+secondPort+shortTimers)
	finish := d.startFio(0, 8, "--rate=,2m")
	filter(t, largeToTarget)
	finish()
	check.Equal(t, d.status().Address, secondPort)
	wantCheck(t, 1, "large ones to the target are lost")
}

func TestDoctorPingsAKernelPath(t *testing.T) {
	startKernelRDMA(t)
	targets := []string{openTarget, "[2001:db8::2]:5555"}
	doctor := func(target string, parts ...string) {
		out, _ := try(t, "srplab", "on", "client", clientProgram+" doctor '"+target+"'")
		t.Log(out)
		wantText(t, strings.Join(strings.Fields(out), " "), parts...)
	}
	for _, target := range targets {
		doctor(target, "MTU skipped", "pings of that size are answered")
	}
	filter(t, "meta length > 1600 drop")
	for _, target := range targets {
		doctor(target, "MTU warning", "answers small pings, but none of that size")
	}
	heal(t)
	on(t, "target", "ip link set eth0 mtu 1500")
	t.Cleanup(func() { on(t, "target", "ip link set eth0 mtu 9000") })
	for _, target := range targets {
		doctor(target, "smaller MTU than the local port")
	}
}

func TestDrainUnderAMountedDisk(t *testing.T) {
	d := driver("ublk").login(t, openTarget+" "+secondPort+" --lun 0")
	t.Cleanup(func() { on(t, "client", "rm -rf /run/srpinit/drained") })
	job := append(fioJob("24m"), "--direct=1", "--ioengine=libaio", "--rate=,1m", "--filename=/mnt/file")
	on(t, "client", fmt.Sprintf(`mkfs.ext4 -qF %s 64M; mount %[1]s /mnt; fallocate -l 24M /mnt/file; fio=%s; rm -f $fio.*
		(set +e; fio %s >$fio.out 2>&1; echo exit $? >$fio.end) >/dev/null 2>&1 &
		stat=/sys/block/$(basename %[1]s)/stat; before=$(awk '{print $5}' $stat)
		until [ $(awk '{print $5}' $stat) -gt $((before + 16)) -o -e $fio.end ]; do sleep 0.05; done`,
		d.LUNs[0].Device, d.fioFiles(), strings.Join(job, " ")))

	t.Log(inClient(t, 0, "logout --drain "+openTarget))
	check.Equal(t, d.status().Address, secondPort)
	sent := filter(t, "ip daddr 192.0.2.2 udp dport 4791 counter")
	wantCheck(t, 1, "drained")
	t.Log(inClient(t, 6, "logout --drain "+secondPort))
	check.DeepEqual(t, sent(), []int{0, 0})

	t.Log(inClient(t, 0, "login "+openTarget))
	wantCheck(t, 0, "2 of 2 paths")
	inClient(t, 0, "logout --drain "+secondPort)
	check.Equal(t, d.status().Address, openTarget)
	d.wantBusy()
	inClient(t, 0, "login "+secondPort)
	out := d.awaitFio()
	t.Log(out)
	wantText(t, out, "err= 0", "READ:", "WRITE:", "exit 0")
	check.Equal(t, d.status().Reconnects, 0)
	t.Log(on(t, "client", "grep 'is drained' /run/srpinit/daemon.log; umount /mnt; e2fsck -fn "+d.LUNs[0].Device))
}

// BenchmarkIdleWithSpares measures the daemon with one session that has four idle paths, one of which is refused.
func BenchmarkIdleWithSpares(b *testing.B) {
	b.Cleanup(func() { on(b, "client", clientProgram+" logout --all --force") })
	on(b, "client", clientProgram+" login "+fourAddresses)
	for b.Loop() {
		out := on(b, "client", `busy() { cat /proc/`+daemonPID+`/task/*/schedstat | awk '{s += $1} END {printf "%.0f", s}'; }
			sleep 5; before=$(busy); sleep 60; echo $(($(busy) - before))`)
		nanoseconds, err := strconv.ParseFloat(strings.TrimSpace(out), 64)
		if err != nil {
			b.Fatal(err)
		}
		b.ReportMetric(nanoseconds/60e9*100, "%core")
	}
}
