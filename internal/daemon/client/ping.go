package client

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
)

// Our choices.
const (
	// grace is how long past a deadline a daemon that answers pings has to say what it was waiting for.
	grace = 10 * time.Second
	// pingLimit is how long a daemon has to answer a ping, and repeatPingLimit the same after it has missed one.
	pingLimit, repeatPingLimit = time.Second, 100 * time.Millisecond
	// pingPause separates two pings.
	pingPause = 250 * time.Millisecond
	// silenceMemory is how long a missed ping shortens the next ones. The daemon may only have been slow.
	silenceMemory = 5 * time.Second
)

// silent has the time at which each Dir's daemon missed a ping of pingLimit, if it has answered nothing since.
// It belongs to the process, because one command makes many calls, through several clients.
var silent sync.Map

// wasJustSilent reports whether the daemon has missed a ping within silenceMemory.
func (c Client) wasJustSilent() bool {
	value, _ := silent.Load(c.Dir)
	missed, ok := value.(time.Time)
	return ok && time.Since(missed) < silenceMemory
}

// watch returns when a call should stop waiting for its answer, and says why. It returns nil once answered has ended.
//
// When a request runs out of time, the daemon's answer names the cause, and may come a little after the deadline.
// A frozen daemon sends none. To tell the two apart, watch pings the daemon from just before the deadline.
func (c Client) watch(ctx, answered context.Context) error {
	deadline, limited := ctx.Deadline()
	limit := pingLimit
	var nextPing <-chan time.Time
	if c.wasJustSilent() {
		limit = repeatPingLimit
		nextPing = time.After(0)
	} else if limited {
		nextPing = time.After(time.Until(deadline) - pingLimit)
	}

	var graceOver <-chan time.Time
	ended := ctx.Done()
	for {
		select {
		case <-answered.Done():
			return nil
		case <-ended:
			if errors.Is(ctx.Err(), context.Canceled) {
				return fmt.Errorf("the daemon has not answered: %w", context.Cause(ctx))
			}
			ended, graceOver = nil, time.After(grace)
		case <-graceOver:
			return c.explainNoAnswer()
		case <-nextPing:
			alive := c.ping(answered, limit)
			if !alive {
				if limit == pingLimit {
					silent.Store(c.Dir, time.Now())
				}
				return c.explainNoAnswer()
			}
			limit, nextPing = pingLimit, nil
			if limited {
				nextPing = time.After(max(time.Until(deadline)-pingLimit, pingPause))
			}
		}
	}
}

// ping reports false if the daemon leaves a request unanswered for limit.
// It asks for the list of sessions, which every release of the daemon gives without waiting for a target.
func (c Client) ping(ctx context.Context, limit time.Duration) bool {
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	conn, err := c.dial(limited)
	if err != nil {
		return true // a daemon that is stopping closes its socket first, and still answers what it has begun
	}
	defer conn.Close()
	stop := context.AfterFunc(limited, func() { _ = conn.Close() })
	defer stop()
	_, err = exchange(conn, api.Request{Version: api.ProtocolVersion, Operation: api.OpAttached})
	return err == nil || !errors.Is(limited.Err(), context.DeadlineExceeded)
}

// explainNoAnswer returns errNoAnswer with the daemon's process ID and a next step.
func (c Client) explainNoAnswer() error {
	pid := c.Dir.Daemon()
	if pid == "" || pid == rundir.UnknownOwner {
		pid = "PID"
	}
	err := fmt.Errorf("%w on %s (process %s)", errNoAnswer, c.Dir.Socket(), pid)
	return errcode.Wrap(errcode.TimedOut, err, fmt.Sprintf("If `ps -o stat %[1]s` shows T, it is suspended: "+
		"run `kill -CONT %[1]s`. Otherwise see its log. The I/O of its disks may be waiting too.", pid))
}
