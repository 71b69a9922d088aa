// Package redial is a [session.Recovery.Redial] over several addresses, for the tests of package session.
//
// It knows paths only by their index. The caller supplies the function that logs in on one.
package redial

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// Our choices.
const (
	// headStart is how long only the preferred path is tried. A login on the old path needs no wait for old packets.
	headStart = 500 * time.Millisecond
	// refusalPause is the mean pause after a failed login. It varies by half either way.
	refusalPause = 200 * time.Millisecond
)

// Config describes the paths of one session.
type Config struct {
	// Paths is the number of paths, at least one.
	Paths int
	// Dial makes one attempt to log in on a path. It is called for several paths at once.
	Dial func(ctx context.Context, path int) (*login.Conn, error)
}

// Dialer logs in on whichever path works. It is safe for concurrent use, but only one Redial may run at a time.
type Dialer struct {
	dial  func(ctx context.Context, path int) (*login.Conn, error)
	paths int

	mu      sync.Mutex
	active  int
	standby bool // the active path is to be avoided
}

// New returns a Dialer. Its Redial and Notify methods fit the fields of [session.Recovery].
func New(cfg Config) *Dialer {
	return &Dialer{dial: cfg.Dial, paths: cfg.Paths}
}

// Active returns the index of the path that was last logged in on.
func (d *Dialer) Active() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.active
}

// Notify records a change of the session's state. After [session.ErrStandby], Redial prefers the next path.
func (d *Dialer) Notify(state session.State, why error) {
	if state == session.Failing {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.standby = errors.Is(why, session.ErrStandby)
}

// Redial tries all paths until one works or ctx ends. It starts with the preferred path, and adds the others
// after half a second. The attempts run at the same time, so that a silent path delays no other.
func (d *Dialer) Redial(ctx context.Context) (*login.Conn, error) {
	round, stop := context.WithCancel(ctx)
	defer stop()
	d.mu.Lock()
	n, was := d.paths, d.active
	preferred := was
	if d.standby {
		preferred = (was + 1) % n
	}
	d.mu.Unlock()

	conns := make([]*login.Conn, n)
	var dials sync.WaitGroup
	for i := range n {
		dials.Go(func() {
			conns[i] = d.dialUntilDone(round, i, i == preferred)
			if conns[i] != nil {
				stop()
			}
		})
	}
	dials.Wait()
	winner := slices.IndexFunc(conns, func(c *login.Conn) bool { return c != nil })
	if winner < 0 {
		return nil, context.Cause(round)
	}
	for _, c := range conns[winner+1:] {
		if c != nil {
			_ = c.Close() // nothing was sent on it
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.active = winner
	return conns[winner], nil
}

// dialUntilDone retries path i until a login succeeds or ctx ends, when it returns nil.
// It retries rejections too, since the ACL may be fixed while I/O waits.
func (d *Dialer) dialUntilDone(ctx context.Context, i int, preferred bool) *login.Conn {
	pause := headStart
	if preferred {
		pause = 0
	}
	for {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil
		}
		pause = refusalPause/2 + rand.N(refusalPause)
		if conn, err := d.dial(ctx, i); err == nil {
			return conn
		}
	}
}
