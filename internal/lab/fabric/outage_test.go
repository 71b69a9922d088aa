//go:build lab

package fabric

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// Soft RoCE repeats a packet for ever at the default retry count. With this one it gives up, as an adapter does.
const likeHardware = "kernel.tl_retry_count: 2\n"

// startWrite writes a random block in the background. Its result waits for that, and returns the block's hash.
func startWrite(t *testing.T, name, device string) (wait func() string) {
	on(t, "client", fmt.Sprintf(`head -c 4k /dev/urandom >/tmp/%s; rm -f /tmp/%[1]s.exit
		(set +e; dd if=/tmp/%[1]s of=%s bs=4k oflag=direct conv=fsync; echo $? >/tmp/%[1]s.exit) >/dev/null 2>&1 &`, name,
		device))
	return func() string {
		check.Equal(t, on(t, "client", "until [ -s /tmp/"+name+".exit ]; do sleep 0.1; done; cat /tmp/"+name+".exit"), "0\n")
		return on(t, "client", "sha256sum </tmp/"+name)
	}
}

// One session keeps its connection, with no daemon. The other loses it, and a daemon keeps its reconnects frequent.
func TestOnePathOutlastsFiveMinutes(t *testing.T) {
	begin(t)
	alone := sessions(t, "login --lun 0 "+onePath)[0]
	tended := sessions(t, "login --lun 1 --via softib1 --set kernel.tl_retry_count=2 "+lowLine)[0]
	startDaemon(t, "--via softib1")
	plug := pull(t, clientLow, clientHigh)
	writes := []func() string{startWrite(t, "alone", alone.LUNs[0].Device), startWrite(t, "tended", tended.LUNs[0].Device)}
	outage(5 * time.Minute)
	check.Equal(t, on(t, "client", "ls /tmp/{alone,tended}.exit 2>/dev/null || true"), "")
	retries := on(t, "client",
		"cat /sys/class/srp_remote_ports/port-"+strings.TrimPrefix(tended.Path, "host")+":1/failed_reconnects")
	plugged := time.Now()
	plug()
	var hashes []string
	for _, wait := range writes {
		hashes = append(hashes, wait())
	}
	took := time.Since(plugged)
	t.Logf("I/O was back %v after the cables, after %s failed reconnects", took.Round(100*time.Millisecond),
		strings.TrimSpace(retries))
	check.That(t, retries != "0\n", "the connection was never lost")
	check.That(t, took < 10*time.Second, "I/O was back only after %v", took) // the kernel's own pause is 50 s by now
	for lun, hash := range hashes {
		check.Equal(t, on(t, "target", fmt.Sprintf("head -c 4k /run/guest/lun%d.img | sha256sum", lun)), hash)
	}
}

// job writes and verifies, again and again, until /tmp/stop exists. Each pass adds a line to /tmp/passes.
const job = `rm -f /tmp/stop /tmp/job.exit; : >/tmp/passes; fallocate -l 4M /mnt/a/data
	(set +e; code=0
	while [ $code = 0 ] && [ ! -e /tmp/stop ]; do
		seed=$RANDOM; fio ` + fioFlags +
	` --randseed=$seed --filename=/mnt/a/data --direct=1 --ioengine=libaio --end_fsync=1 >/tmp/fio.out 2>&1
		code=$?; echo $seed >>/tmp/passes
	done; echo $code >/tmp/job.exit) >/dev/null 2>&1 &`

const fioFlags = "--name=verify --rw=randwrite --bs=64k --iodepth=8 --size=4m --verify=crc32c --verify_fatal=1 " +
	"--verify_state_save=0 --allow_file_create=0"

// awaitPass waits until a whole pass of the job has been made from now on.
func awaitPass(t *testing.T) {
	t.Helper()
	on(t, "client", `goal=$(($(wc -l </tmp/passes) + 2))
		until [ $(wc -l </tmp/passes) -ge $goal ] || [ -e /tmp/job.exit ]; do sleep 0.3; done
		[ ! -e /tmp/job.exit ] || { cat /tmp/fio.out; false; }`)
}

// awaitPaths waits until multipathd has all four paths in use again.
func awaitPaths(t *testing.T) {
	t.Helper()
	on(t, "client",
		`until [ $(multipathd show paths raw format '%t %T' | grep -c 'active ready') = 4 ]; do sleep 0.5; done`)
	srpinit(t, 0, "status --check")
}

func TestMainJob(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	startMultipathd(t, queueForever)
	config := configure(t, likeHardware+"timeout: 170s\ntargets: ["+targetGUID+
		"]\nmounts: [{source: LABEL=one, path: /mnt/a}]")
	out := srpinit(t, 0, "up"+config, "mounted")
	check.That(t, !strings.Contains(out, "WRN"), "up warns:\n%s", out)
	wantMap(t, "/mnt/a", 4)
	check.That(t, strings.HasPrefix(timers(t), "5 5 off ") && !strings.Contains(timers(t), "\n"),
		"the timers are %s", timers(t))
	out = srpinit(t, 0, "doctor"+config, "multipath  ok")
	check.That(t, !strings.Contains(out, "warning"), "doctor warns:\n%s", out)

	on(t, "client", job)
	t.Cleanup(func() { on(t, "client", "touch /tmp/stop") })
	for _, cable := range []string{clientLow, clientHigh, targetHigh, targetLow} {
		plug := pull(t, cable)
		awaitPass(t)
		srpinit(t, 1, "status --check")
		plug()
		awaitPaths(t)
	}
	run(t, "srplab", "opensm", "off")
	awaitPass(t)
	run(t, "srplab", "opensm", "on")
	awaitPass(t)
	awaitPaths(t)

	plug := pull(t, clientLow, clientHigh)
	outage(110 * time.Second)
	plug()
	awaitPass(t)
	awaitPaths(t)

	check.Equal(t, on(t, "client", "touch /tmp/stop; until [ -s /tmp/job.exit ]; do sleep 0.2; done; cat /tmp/job.exit"),
		"0\n")
	seed := strings.TrimSpace(on(t, "client", "tail -n 1 /tmp/passes"))
	srpinit(t, 0, "down"+config, "unmounted", "logged out")
	wantNothingLeft(t)

	on(t, "target", "cp --sparse=always /run/guest/lun1.img "+labtest.Dir()+"/stored")
	run(t, "e2fsck", "-fn", "stored")
	state := run(t, "dumpe2fs", "-h", "stored")
	check.That(t, !strings.Contains(state, "needs_recovery") && !strings.Contains(state, "with errors"), "got\n%s", state)
	run(t, "debugfs", "-R", "dump data data", "stored")
	wantText(t, run(t, "sh", "-c", "fio "+fioFlags+" --randseed="+seed+" --verify_only --filename=data"), "err= 0",
		"READ:")
}
