//go:build lab

package ib

import (
	"fmt"
	"slices"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// BenchmarkScan runs `srpinit list -c` and `ibsrpdm -c` in turns, from start to exit, and reports medians.
func BenchmarkScan(b *testing.B) {
	for _, w := range []struct {
		name           string
		silent, rounds int
	}{{"all_answer", 0, 15}, {"ten_silent", 10, 1}} {
		b.Run(w.name, func(b *testing.B) {
			l := start(b, fmt.Sprintf("%s -s %d", large, w.silent))
			var ours, theirs, ratios []float64
			var resident int64
			for range w.rounds {
				got := l.list("-c")
				want := l.tool("ibsrpdm", "-c")
				check.Equal(b, got.stdout, want.stdout)
				ours = append(ours, got.elapsed.Seconds()*1000)
				theirs = append(theirs, want.elapsed.Seconds()*1000)
				ratios = append(ratios, float64(want.elapsed)/float64(got.elapsed))
				resident = max(resident, got.residentKiB)
			}
			for unit, values := range map[string][]float64{"srpinit-ms": ours, "ibsrpdm-ms": theirs, "ratio": ratios} {
				b.ReportMetric(slices.Sorted(slices.Values(values))[len(values)/2], unit)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(slices.Min(ratios), "ratio-min")
			b.ReportMetric(slices.Max(ratios), "ratio-max")
			b.ReportMetric(float64(resident)/1024, "resident-MiB")
		})
	}
}
