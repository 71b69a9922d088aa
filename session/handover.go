package session

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// drainPoll is our choice: how often [Session.HandOver] looks for writes in flight.
const drainPoll = 2 * time.Millisecond

// HandOver ends the session for a successor. It sends no further I/O, and waits for the writes in flight until ctx ends
// or the channel does. It returns the LUNs that have no write in doubt, for [Recovery.Clean]. Close must still follow.
func (s *Session) HandOver(ctx context.Context) (clean []uint64) {
	release := s.holdIO()
	defer release()
	for s.writing() && ctx.Err() == nil {
		ctxtime.Sleep(ctx, drainPoll)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failLocked(net.ErrClosed)
	for addr, unit := range s.units {
		if unit.inDoubtWrites.count() == 0 {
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
	s.err = errors.New("the process that ran the session has stopped")
	s.hasDisk.Store(len(disks) > 0)
	var luns []*LUN
	for _, info := range disks {
		l := s.resumeLUN(info)
		l.cache.written.Add(1)
		l.attentions.Add(1)
		if !slices.Contains(r.Clean, info.Number) {
			l.inDoubtWrites.addWrites(s.cfg.QueueDepth)
			s.inDoubt = true
		}
		luns = append(luns, l)
	}
	go s.watch()
	return s, luns
}

// resumeLUN returns a LUN that knows only info. If no disk can fit info, the LUN's I/O fails.
func (s *Session) resumeLUN(info Info) *LUN {
	l := unit{s: s, addr: scsi.NewLUN(info.Number)}.newLUN()
	id := identity{wwid: info.WWID}
	if supportedBlockSize(int64(info.BlockSize)) {
		blocks := info.Size / int64(info.BlockSize)
		id.capacity = scsi.Capacity{LastLBA: scsi.LBA(blocks - 1), BlockSize: uint32(info.BlockSize)}
		info.MaxTransfer = max(info.MaxTransfer/info.BlockSize, 1) * info.BlockSize
	} else {
		l.changed.Store(new(fmt.Errorf("%w: it was described with blocks of %d bytes", ErrChanged, info.BlockSize)))
	}
	l.bindCache(info.WWID)
	l.known.Store(&description{info: info, id: id, partial: true})
	return l
}
