package session

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/login"
)

// errNoChannel says that a session has no channel to leave.
var errNoChannel = errors.New("the session has lost its channel")

// Move makes a recovering session continue on conn, a further channel with the same port IDs, and closes the old one.
// It holds I/O back until the commands in flight have ended, so no write is in doubt, and no barrier is needed.
// It then calls commit. Each disk's identity is checked again before its next I/O.
//
// Move fails if commit does, if either channel is lost, or if a write is still in flight when ctx ends.
// The session then goes on as before, and the caller keeps conn.
func (s *Session) Move(ctx context.Context, conn *login.Conn, commit func() error) error {
	old := s.lastConn()
	if err := s.replace(ctx, old, conn, commit); err != nil {
		return err
	}
	_ = old.Close() // no command is left on it, so the target need not confirm that
	return nil
}

func (s *Session) replace(ctx context.Context, old, conn *login.Conn, commit func() error) error {
	if s.recovery == nil {
		return fmt.Errorf("move a session that does not recover: %w", errors.ErrUnsupported)
	}
	release := s.holdIO()
	defer release()
	s.awaitIdle(ctx)
	if s.writing() {
		return fmt.Errorf("a write is still in flight: %w", context.Cause(ctx))
	}
	if err := conn.Err(); err != nil {
		return fmt.Errorf("the new channel has ended: %w", err)
	}
	if err := commit(); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.runsOnLocked(old) {
		return errNoChannel
	}
	s.loseLocked(old, net.ErrClosed)
	s.installLocked(conn)
	return nil
}

// Leave gives up the channel for a reason, as if it were lost. It first waits for the commands in flight,
// until ctx ends.
func (s *Session) Leave(ctx context.Context, reason error) {
	conn := s.lastConn()
	release := s.holdIO()
	defer release()
	s.awaitIdle(ctx)
	s.lose(conn, reason)
}

// awaitIdle returns when no command is outstanding, or ctx has ended.
func (s *Session) awaitIdle(ctx context.Context) {
	for s.outstanding() > 0 && ctx.Err() == nil {
		ctxtime.Sleep(ctx, drainPoll)
	}
}

func (s *Session) outstanding() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.outstandingLocked()
}

// NoteSense takes sense data that another channel with the same port IDs has received, since a target may report
// a unit attention on only one of them. It is for srpinit's own probes, and is not part of the library.
func (s *Session) NoteSense(lun scsi.LUN, sense scsi.Sense) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state == Running && sense.Code == scsi.PowerOn { // another controller's, or it would have ended the channel
		sense.Code = 0
	}
	s.noteSenseLocked(lun, sense)
}
