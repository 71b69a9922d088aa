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
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/srpinit/srpinit/internal/check"
)

const (
	rounds, seconds = 5, 3
	fileSize        = 512 << 20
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

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// prepare returns srpinit, and a file of random bytes in tmpfs.
func prepare(b *testing.B) (program, disk string) {
	program = filepath.Join(b.TempDir(), "srpinit")
	output(b, "env", "CGO_ENABLED=0", "go", "build", "-o", program, "../../cmd/srpinit")
	file, err := os.CreateTemp("/dev/shm", "srpinit-bench-")
	check.NoError(b, err)
	b.Cleanup(func() { _ = os.Remove(file.Name()) })
	_, err = io.CopyN(file, rand.Reader, fileSize)
	check.NoError(b, err)
	check.NoError(b, file.Close())
	return program, file.Name()
}

// serve returns when a server has printed its first line.
func serve(b *testing.B, name string, args ...string) {
	b.Helper()
	_, err := bufio.NewReader(background(b, name, args...)).ReadString('\n')
	check.NoError(b, err)
}

// compare runs two rates in turns, and reports their medians and that of their ratios, with the spread.
func compare(b *testing.B, ourUnit string, ours func() float64, theirUnit string, theirs func() float64) {
	var our, their, ratios []float64
	for round := range rounds {
		our, their = append(our, ours()), append(their, theirs())
		ratios = append(ratios, our[round]/their[round])
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(our), ourUnit)
	b.ReportMetric(median(their), theirUnit)
	b.ReportMetric(median(ratios), "ratio")
	b.ReportMetric(slices.Min(ratios), "ratio-min")
	b.ReportMetric(slices.Max(ratios), "ratio-max")
}

type work struct {
	size, depth int
	random      bool
}

// large is the work whose IOPS are MiB/s.
var large = work{1 << 20, 8, false}

func (w work) run(b *testing.B, program, host string) (iops float64, residentKiB int64) {
	out, state := output(b, program, strings.Fields(fmt.Sprintf("bench %s:5555 --json --duration %ds --block-size %d --depth %d --random=%v", host, seconds, w.size, w.depth, w.random))...)
	var result struct{ IOPS float64 }
	check.NoError(b, json.Unmarshal([]byte(out), &result))
	usage, ok := state.SysUsage().(*syscall.Rusage)
	check.That(b, ok, "no resource usage")
	return result.IOPS, usage.Maxrss
}
