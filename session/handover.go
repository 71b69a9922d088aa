package session

import (
	"context"
	"errors"
	"net"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// drainPoll is our choice: how often [Session.HandOver] looks for writes in flight.
const drainPoll = 2 * time.Millisecond

// HandOver ends the session for a successor. It sends no further I/O, and waits for the writes in flight until ctx ends
// or the channel does. It returns the LUNs that have no write in doubt, for [Recovery.Clean]. Close must still follow.
func (s *Session) HandOver(ctx context.Context) (clean []uint64) {
	defer s.holdIO()()
	for s.writing() {
		if !sleep(ctx, drainPoll) {
			break
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failLocked(net.ErrClosed)
	for addr, unit := range s.units {
		if unit.doubts.open() == 0 {
			clean = append(clean, addr.Number())
		}
	}
	slices.Sort(clean)
	return clean
}

func (s *Session) writing() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.slots, func(c *command) bool { return c != nil && c.Out })
}

// Resume takes over from a process that has left these disks open. The session starts Paused, and treats every write
// as in doubt, but on the LUNs of [Recovery.Clean]. I/O on a LUN fails with [ErrChanged] unless it proves to be
// its disk.
func Resume(disks []Info, cfg Config, r Recovery) (*Session, []*LUN) {
	s := newSession(cfg, r.withDefaults())
	s.err = errors.New("taking over")
	s.hasDisk.Store(len(disks) > 0)
	var luns []*LUN
	for _, info := range disks {
		l := unit{s: s, addr: scsi.NewLUN(info.Number)}.newLUN()
		lastLBA := scsi.LBA(info.Size/int64(info.BlockSize) - 1)
		capacity := scsi.Capacity{LastLBA: lastLBA, BlockSize: uint32(info.BlockSize)}
		l.known.Store(&description{info: info, id: identity{info.WWID, capacity}, partial: true})
		l.written.Add(1)
		l.attentions.Add(1)
		if !slices.Contains(r.Clean, info.Number) {
			l.doubts.addWrites(s.cfg.QueueDepth)
			s.inDoubt = true
		}
		luns = append(luns, l)
	}
	go s.watch()
	return s, luns
}
