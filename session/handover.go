package session

import (
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// HandOver ends the session for a successor. It sends no further I/O, and waits for the writes in flight until ctx ends
// or the channel does. It returns the LUNs that have no write in doubt, for [Recovery.Clean]. Close must still follow.
func (s *Session) HandOver(ctx context.Context) (clean []uint64) {
	luns := s.allLUNs()
	results := fanout.Map(len(luns), luns, func(l *LUN) bool { return l.disk.HandOver(ctx) })
	s.end()
	var inDoubt []uint64
	for i, l := range luns {
		if results[i] {
			clean = append(clean, l.Info().Number)
		} else {
			inDoubt = append(inDoubt, l.Info().Number)
		}
	}
	slices.Sort(clean)
	return slices.DeleteFunc(slices.Compact(clean), func(n uint64) bool { return slices.Contains(inDoubt, n) })
}

// Resume takes over from a process that has left these disks open. The session starts Paused, and treats every write
// as in doubt, but on the LUNs of [Recovery.Clean]. I/O on a LUN fails with [ErrChanged] unless it proves to be
// its disk.
func Resume(disks []Info, cfg Config, r Recovery) (*Session, []*LUN) {
	n := nexus.Start(r.nexus(cfg), errors.New("the process that ran the session has stopped"))
	s := newSession(n, r.disk(cfg))
	var luns []*LUN
	for _, info := range disks {
		inDoubt := n.Config().QueueDepth
		if slices.Contains(r.Clean, info.Number) {
			inDoubt = 0
		}
		d := disk.Resume(disk.Info(info), s.diskCfg, inDoubt, r.PacketLifetime)
		_, _ = d.AddPath(n, info.Number) // a first path is never refused
		luns = append(luns, s.lunOf(d))
	}
	return s, luns
}
