package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/login"
)

// Move makes a recovering session continue on conn, a further channel with the same port IDs, and closes the old one.
// It holds I/O back until the commands in flight have ended, so no write is in doubt, and no barrier is needed.
// It then flushes the disks, and calls commit. Each disk's identity is checked again before its next I/O.
//
// Move fails if a flush or commit does, if either channel is lost, or if a write is still in flight when ctx ends.
// The session then goes on as before, and the caller keeps conn.
func (s *Session) Move(ctx context.Context, conn *login.Conn, commit func() error) error {
	if s.nexus.Config().Recovery == nil {
		return fmt.Errorf("move a session that does not recover: %w", errors.ErrUnsupported)
	}
	old := s.nexus.Link()
	release, err := s.drain(ctx)
	defer release()
	if err != nil {
		return err
	}
	if err := conn.Err(); err != nil {
		return fmt.Errorf("the new channel has ended: %w", err)
	}
	if err := commit(); err != nil {
		return err
	}
	if err := s.nexus.Replace(old, conn); err != nil {
		return err
	}
	release()
	old.Close()
	return nil
}

// Leave gives up the channel for a reason, as if it were lost. It first waits for the commands in flight
// and flushes the disks, until ctx ends.
func (s *Session) Leave(ctx context.Context, reason error) {
	release, _ := s.drain(ctx) // the disk's next Sync reports a failed flush
	defer release()
	s.nexus.Disconnect(reason)
}

// drain holds I/O back until release is called, waits for the commands in flight, and flushes the disks.
func (s *Session) drain(ctx context.Context) (release func(), err error) {
	luns := s.allLUNs()
	failures := fanout.Map(len(luns), luns, func(l *LUN) error { return l.path.Drain(ctx) })
	return func() {
		for _, l := range luns {
			l.path.Undrain()
		}
	}, cmp.Or(failures...)
}

// NoteSense takes sense data that another channel with the same port IDs has received, since a target may report
// a unit attention on only one of them. It is for srpinit's own probes, and is not part of the library.
func (s *Session) NoteSense(lun scsi.LUN, sense scsi.Sense) { s.nexus.NoteSense(lun, sense) }
