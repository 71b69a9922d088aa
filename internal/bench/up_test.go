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

// BenchmarkUp brings 100 embedded targets up on sockets, each time with no service running, and
// does the same with one login after another. Memory is the peaks of up, the service and its supervisor together.
func BenchmarkUp(b *testing.B) {
	const targets = 100
	dir := b.TempDir()
	program, disk, config := filepath.Join(dir, "srpinit"), filepath.Join(dir, "disk"), filepath.Join(dir, "config.yaml")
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
		out, own := resident(b, program, "up", "--config", config)
		together = append(together, time.Since(began).Seconds())
		check.Equal(b, strings.Count(out, "logged in"), targets)
		service := sysfs.At(dir).Text("run/daemon.lock")
		mebibytes = append(mebibytes, float64(own+status(b, service, "VmHWM")+status(b, fmt.Sprint(status(b, service, "PPid")), "VmHWM"))/1024)
		down()
		began = time.Now()
		for i := range targets {
			output(b, program, "login", "--set", "run_dir="+dir+"/run", "--socket", fmt.Sprint(dir, "/run/", i), fmt.Sprintf("127.1.0.%d:5555", i+1))
		}
		inTurn = append(inTurn, time.Since(began).Seconds())
		down()
	}
	b.Logf("up took %.2f s, and the logins %.2f s", together, inTurn)
	b.ReportMetric(table.Rounds(together).Median(), "s/up")
	b.ReportMetric(table.Rounds(inTurn).Median(), "s/logins")
	b.ReportMetric(slices.Max(mebibytes), "MiB")
}

func status(b *testing.B, pid, field string) int64 {
	n, err := strconv.ParseInt(regexp.MustCompile(field + `:\s+(\d+)`).FindStringSubmatch(sysfs.At("/proc", pid).Text("status"))[1], 10, 64)
	check.NoError(b, err)
	return n
}
