package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"time"

	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

// earlyFlushTime is our choice: the wait for a flush while I/O still runs.
const earlyFlushTime = 2 * time.Second

// errNoChannel says that a session has no channel to leave.
var errNoChannel = errors.New("the session has lost its channel")

// Move makes a recovering session continue on conn, a further channel with the same port IDs, and closes the old one.
// It holds I/O back until the commands in flight have ended, so no write is in doubt, and no barrier is needed.
// It then flushes the disks, and calls commit. Each disk's identity is checked again before its next I/O.
//
// Move fails if a flush or commit does, if either channel is lost, or if a write is still in flight when ctx ends.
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
	release, err := s.quiesce(ctx, old)
	defer release()
	if err != nil {
		return err
	}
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

// Leave gives up the channel for a reason, as if it were lost. It first waits for the commands in flight
// and flushes the disks, until ctx ends.
func (s *Session) Leave(ctx context.Context, reason error) {
	conn := s.lastConn()
	release, _ := s.quiesce(ctx, conn) // the disk's next Sync reports a failed flush
	defer release()
	s.lose(conn, reason)
}

// quiesce holds I/O back until release is called, waits for the commands in flight, and flushes the disks.
// It flushes once before that too, so that I/O does not wait for a full cache.
func (s *Session) quiesce(ctx context.Context, conn *login.Conn) (release func(), err error) {
	early, cancel := context.WithTimeout(ctx, earlyFlushTime)
	defer cancel()
	earlyErr := s.flushAll(early, conn)
	release = s.holdIO()
	s.awaitIdle(ctx)
	err = s.flushAll(ctx, conn)
	return release, cmp.Or(earlyErr, err)
}

// flushAll flushes the disks, since the next port may have another cache. It skips what the port refuses to flush,
// or has not flushed when ctx ends. It fails if writes have been lost.
func (s *Session) flushAll(ctx context.Context, conn *login.Conn) error {
	s.mu.Lock()
	units := maps.Clone(s.units)
	s.mu.Unlock()
	for addr, unit := range units { // even a clean one, as a write that has just ended may not be counted yet
		if unit.missing.Load() {
			continue
		}
		o := s.flush(ctx, conn, addr)
		if !failedAtMedium(&o) {
			continue
		}
		lost := s.loseCached(unit, o.sense)
		if lost {
			return fmt.Errorf("LUN %d: %w", addr.Number(), newCommandError(scsi.OpSyncCache10, &o))
		}
	}
	return nil
}

// failedAtMedium reports whether the unit has tried a command, and failed. Linux's target calls that NOT READY.
func failedAtMedium(o *outcome) bool {
	const hardwareError scsi.SenseKey = 4
	key := o.sense.Key
	return key == scsi.MediumError || key == hardwareError || key == scsi.NotReady && !o.notReady()
}

// loseCached makes Sync fail on those of a unit's disks that have cached writes, and reports whether any has.
// A target may report a failed flush only once.
func (s *Session) loseCached(unit *unitState, sense scsi.Sense) (lost bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, cache := range unit.caches {
		if cache.written.Load() != cache.synced.Load() {
			cache.lost.Store(&sense)
			lost = true
		}
	}
	return lost
}

// flush sends SYNCHRONIZE CACHE past the I/O that is held back. Its outcome is empty if it has none.
func (s *Session) flush(ctx context.Context, conn *login.Conn, addr scsi.LUN) (o outcome) {
	for range maxReissues {
		c := &command{Cmd: srp.Cmd{LUN: addr, CDB: scsi.SyncCache()}}
		if ctx.Err() != nil {
			return outcome{}
		}
		admitted := s.admitControl(conn, c)
		if !admitted {
			return outcome{}
		}
		s.send(conn, c.Append(nil), nil)
		select {
		case o = <-c.done:
		case <-ctx.Done():
			return outcome{}
		}
		if o.sense.Key != scsi.UnitAttention {
			break
		}
	}
	return o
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
	s.noteSenseLocked(lun, sense)
}
