//go:build lab

package bench_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// BenchmarkUp brings 100 embedded targets up on sockets, each time with no daemon running, and
// does the same with one login after another. Memory is the peaks of up, the daemon and its supervisor together.
func BenchmarkUp(b *testing.B) {
	const targets = 100
	dir := b.TempDir()
	program := filepath.Join(dir, "srpinit")
	disk := filepath.Join(dir, "disk")
	config := filepath.Join(dir, "config.yaml")
	output(b, "env", "CGO_ENABLED=0", "go", "build", "-o", program, "../../cmd/srpinit")
	check.NoError(b, os.WriteFile(disk, make([]byte, 1<<20), 0o600))
	file := "run_dir: run\ntargets:\n"
	for i := range targets {
		serve(b, program, "target", "--listen", fmt.Sprint("127.1.0.", i+1), disk)
		file += fmt.Sprintf("- {name: t%d, address: '127.1.0.%d:5555', frontend: socket}\n", i, i+1)
	}
	check.NoError(b, os.WriteFile(config, []byte(file), 0o600))
	down := func() {
		output(b, program, "down", "--config", config)
		for sysfs.At(dir).Has("run/control.sock") {
			time.Sleep(10 * time.Millisecond)
		}
	}
	var together, inTurn, mebibytes []float64
	for range rounds {
		began := time.Now()
		out, own := outputAndPeak(b, program, "up", "--config", config)
		together = append(together, time.Since(began).Seconds())
		check.Equal(b, strings.Count(out, "logged in"), targets)
		daemon := sysfs.At(dir).Text("run/daemon.lock")
		supervisor := fmt.Sprint(status(b, daemon, "PPid"))
		kibibytes := own + status(b, daemon, "VmHWM") + status(b, supervisor, "VmHWM")
		mebibytes = append(mebibytes, float64(kibibytes)/1024)
		down()
		began = time.Now()
		for i := range targets {
			address := fmt.Sprintf("127.1.0.%d:5555", i+1)
			output(b, program, "login", "--set", "run_dir="+dir+"/run", "--socket", fmt.Sprint(dir, "/run/", i), address)
		}
		inTurn = append(inTurn, time.Since(began).Seconds())
		down()
	}
	b.Logf("up took %.2f s, and the logins %.2f s", together, inTurn)
	b.ReportMetric(table.Rounds(together).Median(), "s/up")
	b.ReportMetric(table.Rounds(inTurn).Median(), "s/logins")
	b.ReportMetric(slices.Max(mebibytes), "MiB")
}

// status returns a number from /proc/PID/status.
func status(b *testing.B, pid, field string) int64 {
	text := sysfs.At("/proc", pid).Text("status")
	match := regexp.MustCompile(field + `:\s+(\d+)`).FindStringSubmatch(text)
	n, err := strconv.ParseInt(match[1], 10, 64)
	check.NoError(b, err)
	return n
}
