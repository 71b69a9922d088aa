//go:build lab

package bench_test

import (
	"flag"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/bench/table"
)

var baseline = flag.String("baseline", "", "another build of srpinit, for BenchmarkAgainstBaseline")

// BenchmarkAgainstBaseline compares `bench` with that of another build, on one path to one target.
func BenchmarkAgainstBaseline(b *testing.B) {
	if *baseline == "" {
		b.Skip("it needs -baseline")
	}
	program, disk := prepare(b)
	serve(b, program, "target", "--listen", "127.0.0.1", disk)
	for _, w := range []work{{4 << 10, 1, true}, small, large} {
		row := table.Row{Work: "`bench`: " + w.String(), Peer: "the baseline", Goal: 1}
		compare(b, row, w.rate(b, program, "127.0.0.1"), w.rate(b, *baseline, "127.0.0.1"))
	}
	for _, w := range []work{small, large} {
		row := table.Row{Work: "`bench`: " + strings.Replace(w.String(), "read", "write", 1), Peer: "the baseline", Goal: 1}
		compare(b, row, w.rate(b, program, "127.0.0.1", "--write"), w.rate(b, *baseline, "127.0.0.1", "--write"))
	}
}

// BenchmarkChannels compares four channels with one. Only a clear gain should make `channels: auto` more than one.
func BenchmarkChannels(b *testing.B) {
	const several, one = "--set=channels=4", "--set=channels=1"
	program, disk := prepare(b)
	serve(b, program, "target", "--listen", "127.0.0.1", disk)
	for _, w := range []work{small, large} {
		row := table.Row{Work: "`bench`, 4 channels: " + w.String(), Peer: "one channel", Goal: 1}
		compare(b, row, w.rate(b, program, "127.0.0.1", several), w.rate(b, program, "127.0.0.1", one))
	}
	withLoss := lossyLink(b, program, disk)
	row := table.Row{Work: "`bench`, 4 channels: " + large.String() + " with 1% loss", Peer: "one channel", Goal: 1}
	compare(b, row,
		withLoss(1, large.rate(b, program, "192.0.2.2", several)), withLoss(1, large.rate(b, program, "192.0.2.2", one)))
}
