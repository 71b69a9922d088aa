package user

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/session"
)

var (
	errStopped = errors.New("the process that ran the session has stopped")
	errFencing = errors.New("writes of the last daemon may still arrive, so I/O waits for recovery.packet_lifetime")
)

// Resume takes a session over from a process that has left disks open. Its target need not be there.
// clean is what that process had from [Session.HandOver]. On any other LUN, every write counts as in doubt.
func (b *Backend) Resume(n *backend.Nexus, disks []session.Info, clean []uint64, ro RecoveryOptions) *Session {
	s := b.newSession(n, ro)
	s.incomplete.Store(true) // the record does not say whether a LUN was left out
	s.outage = outage{since: time.Now(), handedOver: len(clean) == len(disks)}
	start, inFlight := nexus.Start, 0
	if !s.outage.handedOver {
		s.fencing.Store(true)
		s.paths[n.Active].known.lost = true
		s.log.Warn().Err(errStopped).Str("address", n.Paths[n.Active].Address).Msg("no path; I/O waits")
		if len(n.Paths) > 1 {
			start = nexus.TakeOver
		}
	}
	// A path that comes up checks the disks, so it must find them all.
	s.resuming.Lock()
	defer s.resuming.Unlock()
	for _, p := range s.paths {
		p.start(start, errStopped)
		inFlight += p.QueueDepth * max(b.cfg.Service.Channels, 1)
	}
	for _, info := range disks {
		inDoubt := inFlight
		if slices.Contains(clean, info.Number) {
			inDoubt = 0
		}
		s.Disks = append(s.Disks, s.addDisk(func(cfg disk.Config) *disk.Disk {
			info.MaxTransfer = min(info.MaxTransfer, cfg.MaxTransfer) // a path may have been added since it was opened
			return disk.Resume(disk.Info(info), cfg, inDoubt, b.cfg.Service.Recovery.PacketLifetime)
		}))
	}
	if s.fencing.Load() {
		s.spawn(func() {
			ctxtime.Sleep(s.open, b.cfg.Service.Recovery.PacketLifetime)
			s.update(func() { s.fencing.Store(false) })
		})
	}
	s.startRecall()
	return s
}

// HandOver ends the session's I/O for a successor, and waits for the writes in flight until ctx ends.
// It returns the LUNs that have no write in doubt. Close must still follow.
func (s *Session) HandOver(ctx context.Context) (clean []uint64) {
	disks := s.listDisks()
	for i, isClean := range fanout.Map(max(len(disks), 1), disks, func(d *Disk) bool { return d.HandOver(ctx) }) {
		if isClean {
			clean = append(clean, disks[i].Info().Number)
		}
	}
	return clean
}
