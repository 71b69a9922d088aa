//go:build lab

package pressure

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// fio writes through the page cache, and the target's guest then finds its checksums in the backing file.
const script = `job='--name=fill --rw=write --bs=1m --size=900m --verify=crc32c --verify_fatal=1 ` +
	`--verify_state_save=0 --allow_file_create=0'
cp "$0" $SRPLAB_DIR/srpinit
srplab on client "set -e; grep MemTotal /proc/meminfo; cp $SRPLAB_DIR/srpinit /tmp
	/tmp/srpinit login 192.0.2.2:5555 --frontend $FRONTEND
	pid=\$(cat /run/srpinit/daemon.lock)
	fio $job --filename=$DEVICE --do_verify=0 --end_fsync=1
	grep -E 'VmHWM|VmLck' /proc/\$pid/status; echo oom \$(cat /proc/\$pid/oom_score_adj)
	for stat in /proc/\$pid/task/*/stat; do echo flusher \$((\$(cut -d' ' -f9 \$stat) >> 19 & 3)); done | sort -u
	/tmp/srpinit status --check; /tmp/srpinit logout --all; cat /run/srpinit/daemon.log
	! dmesg | grep -iE 'out of memory|I/O error'"
srplab on target "fio $job --verify_only --filename=/run/guest/lun0.img"`

func TestBufferedWritesWithLittleMemory(t *testing.T) {
	for frontend, device := range map[string]string{"ublk": "/dev/ublkb0", "nbd": "/dev/nbd0"} {
		t.Run(frontend, func(t *testing.T) { fill(t, frontend, device) })
	}
}

func fill(t *testing.T, frontend, device string) {
	ctx, cancel := context.WithTimeout(t.Context(), 15*time.Minute)
	defer cancel()
	program := filepath.Join(t.TempDir(), "srpinit")
	cmd := exec.CommandContext(ctx, "sh", "-ec",
		`go build -o "$0" ../../../cmd/srpinit; exec ../srplab run --client bash -ec "$1" "$0"`, program, script)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "SRPLAB_CLIENT_MIB=256", "FRONTEND="+frontend, "DEVICE="+device)
	out, err := cmd.CombinedOutput()
	t.Logf("%s", out)
	check.NoError(t, err)
	number := func(label string) int {
		m := regexp.MustCompile(label + `:?\s+(-?\d+)`).FindSubmatch(out)
		check.That(t, m != nil, "there is no %s", label)
		n, _ := strconv.Atoi(string(m[1]))
		return n
	}
	check.That(t, number("MemTotal") < 256<<10 && number("VmHWM") < 96<<10,
		"the client or the daemon had too much memory")
	check.That(t, number("VmLck") > 0 && number("oom") == -1000 && number("flusher") == 3,
		"the daemon was not protected")
	check.Equal(t, bytes.Count(out, []byte("err= 0")), 2)
}
