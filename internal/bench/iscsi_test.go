//go:build lab

package bench_test

import (
	"bufio"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/check"
)

const (
	rounds, seconds = 5, 3
	fileSize        = 512 << 20
	iqn             = "iqn.2026-01.test.srpinit:bench"
)

// TestMain moves to a network namespace of its own, where both targets' ports are free.
func TestMain(m *testing.M) {
	if os.Getenv("IN_BENCH_NAMESPACE") != "" {
		m.Run()
		return
	}
	const script = `IN_BENCH_NAMESPACE=1 exec unshare --net sh -c 'ip link set lo up && exec "$@"' sh "$@"`
	panic(syscall.Exec("/bin/sh", append([]string{"sh", "-c", script, "sh"}, os.Args...), os.Environ()))
}

func output(b *testing.B, name string, args ...string) (string, *os.ProcessState) {
	b.Helper()
	cmd := exec.CommandContext(b.Context(), name, args...)
	out, err := cmd.CombinedOutput()
	check.That(b, err == nil, "%s: %v\n%s", name, err, out)
	return string(out), cmd.ProcessState
}

// background starts a server for as long as the benchmark runs, and returns its output.
func background(b *testing.B, name string, args ...string) io.Reader {
	b.Helper()
	cmd := exec.CommandContext(b.Context(), name, args...)
	stdout, err := cmd.StdoutPipe()
	check.NoError(b, err)
	check.NoError(b, cmd.Start())
	b.Cleanup(func() { _ = cmd.Wait() })
	return stdout
}

func startTGT(b *testing.B, file string) {
	control := strconv.Itoa(1 + os.Getpid()%30000)
	background(b, "tgtd", "-f", "-C", control, "--iscsi", "portal=127.0.0.1:3260")
	for deadline := time.Now().Add(time.Minute); exec.CommandContext(b.Context(), "tgtadm", "-C", control, "-m", "sys", "-o", "show").Run() != nil; {
		check.That(b, time.Now().Before(deadline), "tgtd did not start")
	}
	for _, step := range []string{"-m target -o new -T " + iqn, "-m logicalunit -o new -l 1 -b " + file, "-m target -o bind -I ALL"} {
		output(b, "tgtadm", strings.Fields("-C "+control+" -L iscsi -t 1 "+step)...)
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// BenchmarkAgainstISCSI reads one file in tmpfs through srpinit's two ends and through
// iscsi-perf and tgt, in turns, and reports medians. It needs root, tgt and libiscsi-bin.
func BenchmarkAgainstISCSI(b *testing.B) {
	binary := filepath.Join(b.TempDir(), "srpinit")
	output(b, "env", "CGO_ENABLED=0", "go", "build", "-o", binary, "../../cmd/srpinit")
	file, err := os.CreateTemp("/dev/shm", "srpinit-bench-")
	check.NoError(b, err)
	defer os.Remove(file.Name())
	_, err = io.CopyN(file, rand.Reader, fileSize)
	check.NoError(b, err)
	check.NoError(b, file.Close())
	startTGT(b, file.Name())
	_, err = bufio.NewReader(background(b, binary, "target", "--listen", "127.0.0.1", file.Name())).ReadString('\n')
	check.NoError(b, err)

	for _, w := range []struct {
		size, depth int
		random      bool
	}{{4 << 10, 1, true}, {4 << 10, 32, true}, {1 << 20, 8, false}} {
		ourArgs := strings.Fields(fmt.Sprintf("bench 127.0.0.1:5555 --json --duration %ds --block-size %d --depth %d --random=%v", seconds, w.size, w.depth, w.random))
		theirArgs := strings.Fields(fmt.Sprintf("-t %d -b %d -m %d iscsi://127.0.0.1/%s/1", seconds, w.size/512, w.depth, iqn))
		if w.random {
			theirArgs = slices.Insert(theirArgs, 0, "-r")
		}
		b.Run(fmt.Sprintf("%dKiB_depth%d", w.size>>10, w.depth), func(b *testing.B) {
			var ours, theirs, ratios []float64
			var resident int64
			for round := range rounds {
				iops, kibibytes := runOurs(b, binary, ourArgs)
				ours, theirs, resident = append(ours, iops), append(theirs, runTheirs(b, theirArgs)), max(resident, kibibytes)
				ratios = append(ratios, iops/theirs[round])
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(ours), "srp-IOPS")
			b.ReportMetric(median(theirs), "iscsi-IOPS")
			b.ReportMetric(median(ratios), "ratio")
			b.ReportMetric(slices.Min(ratios), "ratio-min")
			b.ReportMetric(slices.Max(ratios), "ratio-max")
			b.ReportMetric(float64(resident)/1024, "resident-MiB")
		})
	}
}

func runOurs(b *testing.B, binary string, args []string) (iops float64, residentKiB int64) {
	out, state := output(b, binary, args...)
	var result struct{ IOPS float64 }
	check.NoError(b, json.Unmarshal([]byte(out), &result))
	usage, ok := state.SysUsage().(*syscall.Rusage)
	check.That(b, ok, "no resource usage")
	return result.IOPS, usage.Maxrss
}

func runTheirs(b *testing.B, args []string) float64 {
	out, _ := output(b, "iscsi-perf", args...)
	averages := regexp.MustCompile(`iops average (\d+)`).FindAllStringSubmatch(out, -1)
	check.That(b, len(averages) > 0, "iscsi-perf printed no average:\n%s", out)
	iops, err := strconv.ParseFloat(averages[len(averages)-1][1], 64)
	check.NoError(b, err)
	return iops
}
