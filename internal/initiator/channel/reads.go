package channel

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// readStall is our choice. If no read ends for this long and no packet is missing, those outstanding are waiting for
// their units and not for the path. Those units then leave the window, so that they cannot hold up the others.
const readStall = 250 * time.Millisecond

// reads keeps the data that the target has been asked for within the connection's read window.
type reads struct {
	bytes int        // of the outstanding commands that count
	ended uint64     // how many reads have ended
	held  []*Command // wait for the window, oldest first
	stall *time.Timer
	// stalled is the units whose reads neither wait nor count, until one of those ends.
	stalled []scsi.LUN
}

// LargestTransfer returns the most that one command should write, or read, as the path is now.
func (ch *Channel) LargestTransfer(out bool) int {
	w := ch.conn.Window()
	if out {
		return cmp.Or(w.LargestOut, math.MaxInt)
	}
	return cmp.Or(w.LargestIn, math.MaxInt)
}

func (c *Command) readLen() int {
	if c.Out {
		return 0
	}
	return len(c.Data)
}

// windowAdmitsLocked reports whether the read window lets c go now. One read alone always fits.
func (ch *Channel) windowAdmitsLocked(c *Command) bool {
	r := &ch.reads
	if r.cost(c) == 0 {
		return true
	}
	if len(r.held) > 0 && r.held[0] != c {
		return false
	}
	window := ch.conn.Window().In
	return window == 0 || r.bytes == 0 || r.bytes+c.readLen() <= window
}

// holdLocked gives c a place among the reads that wait for the window, unless it has one.
func (ch *Channel) holdLocked(c *Command) {
	r := &ch.reads
	if !slices.Contains(r.held, c) {
		r.held = append(r.held, c)
	}
	if r.stall == nil {
		ended := r.ended
		r.stall = time.AfterFunc(readStall, func() { ch.checkReads(ended) })
	}
}

func (ch *Channel) unholdLocked(c *Command) {
	r := &ch.reads
	i := slices.Index(r.held, c)
	if i < 0 {
		return
	}
	r.held = slices.Delete(r.held, i, i+1)
	if len(r.held) == 0 && r.stall != nil {
		r.stall.Stop()
		r.stall = nil
	}
}

// checkReads takes the units of the outstanding reads for stalled, if no more than that many reads have ended.
func (ch *Channel) checkReads(ended uint64) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	r := &ch.reads
	r.stall = nil
	if r.ended == ended && !ch.conn.Window().Recovering {
		for _, c := range ch.slots {
			if c != nil && c.counted > 0 {
				r.noteStalled(c)
			}
		}
	}
	ch.room.Broadcast()
}

func (r *reads) noteStalled(c *Command) {
	r.bytes -= c.counted
	c.counted = 0
	if !slices.Contains(r.stalled, c.LUN) {
		r.stalled = append(r.stalled, c.LUN)
	}
}

// cost returns the bytes that c would take of the window.
func (r *reads) cost(c *Command) int {
	if slices.Contains(r.stalled, c.LUN) {
		return 0
	}
	return c.readLen()
}

func (r *reads) begin(c *Command) {
	c.counted = r.cost(c)
	r.bytes += c.counted
}

func (r *reads) end(c *Command) {
	if c.readLen() == 0 {
		return
	}
	r.bytes -= c.counted
	r.ended++
	if i := slices.Index(r.stalled, c.LUN); i >= 0 {
		r.stalled = slices.Delete(r.stalled, i, i+1)
	}
}
