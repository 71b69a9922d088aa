// Package table gives the data path's benchmarks one format. internal/bench/run collects their rows.
package table

import (
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"
)

// Rounds is one figure from each round.
type Rounds []float64

// Median returns the middle figure. There must be at least one round.
func (r Rounds) Median() float64 {
	s := slices.Sorted(slices.Values(r))
	return (s[len(s)/2] + s[(len(s)-1)/2]) / 2
}

// String gives the median and the spread.
func (r Rounds) String() string {
	digits := 0
	if m := r.Median(); m < 10 {
		digits = 2
	} else if m < 100 {
		digits = 1
	}
	text := func(v float64) string { return strconv.FormatFloat(v, 'f', digits, 64) }
	return fmt.Sprintf("%s (%s to %s)", text(r.Median()), text(slices.Min(r)), text(slices.Max(r)))
}

// Row compares the IOPS of two sides that were measured in turns.
type Row struct {
	Work, Peer   string
	Ours, Theirs Rounds
	// Goal is the ratio that we want.
	Goal float64
}

// Report prints the row, with the median of the rounds' ratios.
func (r Row) Report(b *testing.B) {
	var ratios Rounds
	for round, ours := range r.Ours {
		ratios = append(ratios, ours/r.Theirs[round])
	}
	fmt.Fprintf(b.Output(), "| %s | %v | %s | %v | %v | %g, %s |\n",
		r.Work, r.Ours, r.Peer, r.Theirs, ratios, r.Goal, Verdict(ratios.Median() >= r.Goal))
	b.ReportMetric(0, "ns/op")
}

// Verdict returns the word for whether a goal is met.
func Verdict(met bool) string {
	if met {
		return "met"
	}
	return "**short**"
}

// Idle prints the processor time that something with no work has used in a period.
func Idle(b *testing.B, subject string, used, period time.Duration) {
	percent := 100 * used.Seconds() / period.Seconds()
	Note(b, "%s %.2f%% of a core (goal: under 1%%, %s).", subject, percent, Verdict(percent < 1))
}

// Stall prints the seconds for which a cut holds some work up. Ours should be shorter than the peer's.
func Stall(b *testing.B, work, peer string, ours, theirs Rounds) {
	Note(b, "A cut of one of two paths stalls %s for %v s, and for %v s with %s (goal: shorter, %s).",
		work, ours, theirs, peer, Verdict(ours.Median() < theirs.Median()))
}

// Note prints a figure that has no peer.
func Note(b *testing.B, format string, args ...any) {
	fmt.Fprintf(b.Output(), "* "+format+"\n", args...)
	b.ReportMetric(0, "ns/op")
}
