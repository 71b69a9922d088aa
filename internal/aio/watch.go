package aio

import (
	"slices"
	"time"
)

// Timed is a [Channel] that lets a busy driver watch its deadlines. A timer of the runtime would wake other threads
// for each deadline, even for one that has moved since.
type Timed interface {
	// Watch promises a call of Tick at each deadline, and at least every few milliseconds, until Unwatch.
	// A driver can get stuck, so the channel still needs a late timer of its own.
	Watch()
	Unwatch()
	// Tick acts on a deadline that has passed. It returns the next one, or the zero time.
	Tick(now time.Time) (due time.Time)
}

// watchList is the channels whose deadlines a driver watches.
type watchList []watched

type watched struct {
	Timed
	used bool // since the last prune
}

func (l *watchList) add(c Timed) {
	for i := range *l {
		if w := &(*l)[i]; w.Timed == c {
			w.used = true
			return
		}
	}
	c.Watch()
	*l = append(*l, watched{c, true})
}

// tick returns the time to the next deadline, or limit if that is shorter.
func (l *watchList) tick(now time.Time, limit time.Duration) time.Duration {
	for _, w := range *l {
		if due := w.Tick(now); !due.IsZero() {
			limit = min(limit, due.Sub(now))
		}
	}
	return max(limit, 0)
}

// prune drops the channels that have not been added since the last call.
func (l *watchList) prune() {
	for _, w := range *l {
		if !w.used {
			w.Unwatch()
		}
	}
	*l = slices.DeleteFunc(*l, func(w watched) bool { return !w.used })
	for i := range *l {
		(*l)[i].used = false
	}
}

func (l *watchList) clear() {
	for _, w := range *l {
		w.Unwatch()
	}
	*l = slices.Delete(*l, 0, len(*l))
}
