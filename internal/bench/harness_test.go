//go:build lab

package bench_test

import (
	"bufio"
	"crypto/rand"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/bytesize"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const fileSize = 512 << 20

var (
	rounds = 5
	turn   = 3 * time.Second
)

func init() {
	flag.IntVar(&rounds, "rounds", rounds, "how often the two sides of a comparison take turns")
	flag.DurationVar(&turn, "turn", turn, "the length of a turn")
}

// TestMain moves to a network namespace of its own, where both targets' ports are free.
func TestMain(m *testing.M) {
	if os.Getenv("IN_BENCH_NAMESPACE") != "" {
		m.Run()
		return
	}
	const script = `IN_BENCH_NAMESPACE=1 exec unshare --net sh -c 'ip link set lo up && exec "$@"' sh "$@"`
	panic(syscall.Exec("/bin/sh", append([]string{"sh", "-c", script, "sh"}, os.Args...), os.Environ()))
}

func output(b *testing.B, name string, args ...string) string {
	b.Helper()
	out, err := exec.CommandContext(b.Context(), name, args...).CombinedOutput()
	check.That(b, err == nil, "%s: %v\n%s", name, err, out)
	return string(out)
}

// outputAndPeak runs a program, and returns its output and its peak resident size in KiB.
// It uses time(1), as the peak of our own child would start from this process's size.
func outputAndPeak(b *testing.B, program string, args ...string) (string, int64) {
	b.Helper()
	dir := b.TempDir()
	out := output(b, "time", append([]string{"-f", "%M", "-o", dir + "/peak", program}, args...)...)
	peak, err := strconv.ParseInt(sysfs.At(dir).Text("peak"), 10, 64)
	check.NoError(b, err)
	return out, peak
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

// prepare returns srpinit, and a file of random bytes in tmpfs.
func prepare(b *testing.B) (program, disk string) {
	program = filepath.Join(b.TempDir(), "srpinit")
	output(b, "env", "CGO_ENABLED=0", "go", "build", "-o", program, "../../cmd/srpinit")
	return program, randomFile(b)
}

func randomFile(b *testing.B) string {
	file, err := os.CreateTemp("/dev/shm", "srpinit-bench-")
	check.NoError(b, err)
	b.Cleanup(func() { _ = os.Remove(file.Name()) })
	_, err = io.CopyN(file, rand.Reader, fileSize)
	check.NoError(b, err)
	check.NoError(b, file.Close())
	return file.Name()
}

// serve starts a server, and returns when that has printed its first line.
func serve(b *testing.B, name string, args ...string) {
	b.Helper()
	_, err := bufio.NewReader(background(b, name, args...)).ReadString('\n')
	check.NoError(b, err)
}

// compare fills a row with two rates that take turns.
func compare(b *testing.B, row table.Row, ours, theirs func() float64) {
	for range rounds {
		row.Ours = append(row.Ours, ours())
		row.Theirs = append(row.Theirs, theirs())
	}
	row.Report(b)
}

type work struct {
	size, depth int
	random      bool
}

// The IOPS of large are MiB/s.
var small, large = work{4 << 10, 32, true}, work{1 << 20, 8, false}

func (w work) String() string {
	if w.random {
		return fmt.Sprintf("%s random read at depth %d", bytesize.Format(int64(w.size)), w.depth)
	}
	return fmt.Sprintf("%s read at depth %d", bytesize.Format(int64(w.size)), w.depth)
}

func (w work) args(host string, d time.Duration) []string {
	const format = "bench %s:5555 --json --duration %v --block-size %d --depth %d --random=%v"
	return strings.Fields(fmt.Sprintf(format, host, d, w.size, w.depth, w.random))
}

func (w work) rate(b *testing.B, program, host string, options ...string) func() float64 {
	return func() float64 {
		var result struct{ IOPS float64 }
		out := output(b, program, append(w.args(host, turn), options...)...)
		check.NoError(b, json.Unmarshal([]byte(out), &result))
		return result.IOPS
	}
}
