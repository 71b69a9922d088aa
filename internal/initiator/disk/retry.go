package disk

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Our choices.
const (
	// maxReissues covers the unit attentions that can be queued, and aborts.
	maxReissues = 16
	firstPause  = time.Millisecond
	maxPause    = 500 * time.Millisecond
	// pollPause is how often a rare step looks for commands in flight.
	pollPause = 2 * time.Millisecond
)

// retries is what a request has used of each of its limits. Its methods return nil if it may be tried again.
type retries struct {
	firstLost time.Time
	reissues  int
	// busy and unready are the sums of the pauses after such answers, and lastPause is the latest.
	busy, unready, lastPause time.Duration
}

// afterStatus follows a response other than success. It allows a retry if the same path may soon run the command.
func (t *retries) afterStatus(ctx context.Context, n *nexus.Nexus, op scsi.Opcode, o *channel.Outcome) error {
	err := newCommandError(op, o)
	switch key := o.Sense.Key; {
	case o.Sense.Deferred: // an earlier write was lost, which a retry would hide
	case (key == scsi.UnitAttention || key == scsi.AbortedCommand) && t.reissues < maxReissues:
		t.reissues++
		return nil
	case o.Status == scsi.Busy || o.Status == scsi.TaskSetFull || o.Status == scsi.TaskAborted:
		return t.pauseWithin(ctx, n, &t.busy, err)
	}
	return err
}

// pauseWithin pauses, and adds that to spent. It returns err instead once spent has reached a command's timeout.
func (t *retries) pauseWithin(ctx context.Context, n *nexus.Nexus, spent *time.Duration, err error) error {
	if *spent >= n.Config().CommandTimeout {
		return err
	}
	*spent += t.pause(ctx, n)
	return nil
}

// pause waits twice as long as the last time, and returns that length.
func (t *retries) pause(ctx context.Context, n *nexus.Nexus) time.Duration {
	t.lastPause = min(max(2*t.lastPause, firstPause), maxPause)
	select {
	case <-time.After(t.lastPause):
	case <-n.Done():
	case <-ctx.Done():
	}
	return t.lastPause
}

// afterLoss ends a request that is lost on every link for the recovery's limit, however well the logins go.
func (t *retries) afterLoss(n *nexus.Nexus, request string) error {
	r := n.Config().Recovery
	switch {
	case t.firstLost.IsZero():
		t.firstLost = time.Now()
	case r != nil && r.Limit > 0 && time.Since(t.firstLost) >= r.Limit:
		return fmt.Errorf("%w to %s on any channel within %v", channel.ErrTimeout, request, r.Limit)
	}
	return nil
}

// roam makes a nexus that has several addresses leave a port on standby, and reports whether it has.
func roam(link *nexus.Link, answer error) bool {
	return errors.Is(answer, ErrStandby) && link.Roam(fmt.Errorf("%w: %w", ErrStandby, answer))
}

// within returns a context that ends with either of two.
func within(ctx, other context.Context) (context.Context, context.CancelFunc) {
	both, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return both, func() {
		stop()
		cancel(nil)
	}
}

// poll returns when done does, or ctx has ended.
func poll(ctx context.Context, done func() bool) {
	for !done() && ctx.Err() == nil {
		ctxtime.Sleep(ctx, pollPause)
	}
}
