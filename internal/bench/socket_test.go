//go:build lab

package bench_test

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/frontend/nbd"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// startNBDKit serves a file over TCP, and returns its URI.
func startNBDKit(b *testing.B, file string) string {
	const host, port = "127.0.0.1", "10809"
	background(b, "nbdkit", "--foreground", "--ipaddr", host, "--port", port, "file", file)
	address, deadline := net.JoinHostPort(host, port), time.Now().Add(time.Minute)
	for {
		conn, err := net.Dial("tcp", address)
		if err == nil {
			check.NoError(b, conn.Close())
			return "nbd://" + address
		}
		check.That(b, time.Now().Before(deadline), "nbdkit did not start: %v", err)
	}
}

// startSocket serves a file through the embedded target and the socket frontend, and returns its URI.
func startSocket(b *testing.B, program, file string) string {
	socket := filepath.Join(b.TempDir(), "socket")
	serve(b, program, "target", "--listen", "127.0.0.1", file)
	serve(b, program, "login", "127.0.0.1:5555", "--socket", socket, "--foreground")
	return nbd.URI("0", socket)
}

// fioRate measures the work on an NBD export.
func (w work) fioRate(b *testing.B, uri string) func() float64 {
	pattern := "read"
	if w.random {
		pattern = "randread"
	}
	report := filepath.Join(b.TempDir(), "report")
	const format = "--name=job --ioengine=nbd --uri=%s --rw=%s --bs=%d --iodepth=%d --time_based --runtime=%dms " +
		"--output-format=json --output=%s"
	args := strings.Fields(fmt.Sprintf(format, uri, pattern, w.size, w.depth, turn.Milliseconds(), report))
	return func() float64 {
		output(b, "fio", args...)
		text, err := os.ReadFile(report)
		check.NoError(b, err)
		_, object, _ := strings.Cut(string(text), "{") // the engine's messages come first
		var result struct {
			Jobs [1]struct{ Read struct{ IOPS float64 } }
		}
		check.NoError(b, json.Unmarshal([]byte("{"+object), &result))
		return result.Jobs[0].Read.IOPS
	}
}

// BenchmarkPathAgainstNBDKit has fio read one file in tmpfs through srpinit's two ends, and from nbdkit.
// It needs fio and nbdkit.
func BenchmarkPathAgainstNBDKit(b *testing.B) {
	program, disk := prepare(b)
	ours, theirs := startSocket(b, program, disk), startNBDKit(b, disk)
	for i, w := range []work{small, large} {
		row := table.Row{Work: "`--socket`: " + w.String(), Peer: "nbdkit", Goal: []float64{0.8, 0.7}[i]}
		compare(b, row, w.fioRate(b, ours), w.fioRate(b, theirs))
	}
}
