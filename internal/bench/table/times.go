package table

import (
	"testing"
	"time"
)

// Race compares the times that two sides take for some work, in turns.
type Race struct {
	Work, Peer string
	// Goal is the highest ratio that we want.
	Goal float64

	ours, theirs, ratios Rounds
}

// Add notes a round.
func (r *Race) Add(ours, theirs time.Duration) {
	r.ours, r.theirs = append(r.ours, ours.Seconds()), append(r.theirs, theirs.Seconds())
	r.ratios = append(r.ratios, ours.Seconds()/theirs.Seconds())
}

// Report prints the seconds, with the median of the rounds' ratios.
func (r *Race) Report(b *testing.B) {
	Note(b, "%s takes %v s, and %v s with %s: a ratio of %v (goal: at most %g, %s).",
		r.Work, r.ours, r.theirs, r.Peer, r.ratios, r.Goal, Verdict(r.ratios.Median() <= r.Goal))
}

// Limit prints the seconds of some work that has no peer.
func Limit(b *testing.B, work string, seconds Rounds, goal time.Duration) {
	Note(b, "%s takes %v s (goal: at most %g s, %s).",
		work, seconds, goal.Seconds(), Verdict(seconds.Median() <= goal.Seconds()))
}
