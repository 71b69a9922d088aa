// Package stats turns the counters of successive health reports into totals that never fall, and into rates.
//
// A device's counters start again with each login, and with each start of the daemon. The totals here do not.
package stats

import (
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
)

// Counts is what has happened on a path.
type Counts struct {
	backend.IO
	Reconnects uint64
}

// Plus returns the sum of c and d.
func (c Counts) Plus(d Counts) Counts {
	c.Reads += d.Reads
	c.Writes += d.Writes
	c.ReadBytes += d.ReadBytes
	c.WriteBytes += d.WriteBytes
	c.ReadTime += d.ReadTime
	c.WriteTime += d.WriteTime
	c.Errors += d.Errors
	c.Reconnects += d.Reconnects
	return c
}

// Tally follows the counters of one path. Its zero value is ready.
type Tally struct {
	// Total begins with the first reading.
	Total Counts

	last            Counts
	session, device string
}

// Add takes the next reading, and returns what has happened since the last one.
func (t *Tally) Add(p health.Path) (change Counts) {
	if p.Session == "" {
		return Counts{}
	}
	if p.Session != t.session {
		t.session, t.last = p.Session, Counts{}
	}
	// The kernel's reconnects are counted in its log, so their number falls when old lines are dropped.
	if p.Works || p.Reconnects > 0 {
		change.Reconnects = p.Reconnects - min(t.last.Reconnects, p.Reconnects)
		t.last.Reconnects = p.Reconnects
	}
	if hasReading(p) {
		if p.Device != t.device || p.IO.Reads < t.last.Reads || p.IO.Writes < t.last.Writes {
			t.device, t.last.IO = p.Device, backend.IO{}
		}
		change.IO = since(t.last.IO, p.IO)
		t.last.IO = p.IO
	}
	t.Total = t.Total.Plus(change)
	return change
}

// hasReading reports whether p.IO is known. A daemon that does not answer shows zeros, but still has its counters.
func hasReading(p health.Path) bool { return p.Session != "" && (p.Works || p.IO != backend.IO{}) }

// since subtracts two readings of one device.
func since(before, now backend.IO) backend.IO {
	grown := func(before, now uint64) uint64 { return now - min(before, now) }
	return backend.IO{
		Reads: now.Reads - before.Reads, Writes: now.Writes - before.Writes,
		ReadBytes: grown(before.ReadBytes, now.ReadBytes), WriteBytes: grown(before.WriteBytes, now.WriteBytes),
		ReadTime: timeSince(before.ReadTime, now.ReadTime), WriteTime: timeSince(before.WriteTime, now.WriteTime),
		Errors: grown(before.Errors, now.Errors),
	}
}

// timeWrap is where the kernel's sums of latencies wrap. At a queue depth of 100, that takes 12 hours.
const timeWrap = 1 << 32 * time.Millisecond

func timeSince(before, now time.Duration) time.Duration {
	if now < before && before-now > timeWrap/2 {
		now += timeWrap
	}
	return max(now-before, 0)
}
