// Package redial chooses the path on which a userspace session logs in again after it has lost its channel.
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
	// Active is the index of the path that the session last used.
	Active int
	// Dial makes one attempt to log in on a path. It is called for several paths at once.
	Dial func(ctx context.Context, path int) (*login.Conn, error)
	// Moved, if set, is called before a login on another path is used. If it fails, the login is closed.
	Moved func(path int) error
	// Avoid, if set, reports whether a path may not be used for now.
	Avoid func(path int) bool
}

// Dialer logs in on whichever path works. It is safe for concurrent use, but only one Redial may run at a time.
type Dialer struct {
	dial  func(ctx context.Context, path int) (*login.Conn, error)
	moved func(path int) error
	avoid func(path int) bool
	// choosing is held by Redial and by Switch, so that only one of them changes the active path.
	choosing sync.Mutex

	mu       sync.Mutex
	paths    int
	active   int
	endRound func() // ends the running Redial, so that the session calls it again
	standby  bool   // the active path is to be avoided
	failure  error  // of the last attempt
}

// New returns a Dialer. Its Redial and Notify methods fit the fields of [session.Recovery].
func New(cfg Config) *Dialer {
	if cfg.Avoid == nil {
		cfg.Avoid = func(int) bool { return false }
	}
	return &Dialer{dial: cfg.Dial, moved: cfg.Moved, avoid: cfg.Avoid, paths: cfg.Paths, active: cfg.Active}
}

// Active returns the index of the path that was last logged in on.
func (d *Dialer) Active() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.active
}

// Failure returns why the last login failed, or nil if none has failed since the session last paused or resumed.
func (d *Dialer) Failure() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.failure
}

// Grow raises the number of paths to n. If that adds a path, a running Redial returns an error,
// so that the next one tries the new path too.
func (d *Dialer) Grow(n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if n <= d.paths {
		return
	}
	d.paths = n
	if d.endRound != nil {
		d.endRound()
	}
}

// Notify records a change of the session's state. After [session.ErrStandby], Redial prefers the next path.
func (d *Dialer) Notify(state session.State, why error) {
	if state == session.Failing {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.standby = errors.Is(why, session.ErrStandby)
	d.failure = nil
}

// Redial tries all paths until one works or ctx ends. It starts with the preferred path, and adds the others
// after half a second. The attempts run at the same time, so that a silent path delays no other.
func (d *Dialer) Redial(ctx context.Context) (*login.Conn, error) {
	d.choosing.Lock()
	defer d.choosing.Unlock()
	round, stop := context.WithCancel(ctx)
	defer stop()
	d.mu.Lock()
	n, was := d.paths, d.active
	preferred := was
	if d.standby {
		preferred = (was + 1) % n
	}
	d.endRound = stop
	d.mu.Unlock()
	for range n {
		if d.avoid(preferred) {
			preferred = (preferred + 1) % n
		}
	}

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
	if err := d.use(winner); err != nil {
		d.setFailure(err)
		restoreErr := d.use(was)
		closeErr := conns[winner].Close()
		return nil, errors.Join(err, restoreErr, closeErr)
	}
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
		if d.avoid(i) {
			continue
		}
		conn, err := d.dial(ctx, i)
		if err == nil && d.avoid(i) { // since the login began
			_ = conn.Close() // nothing was sent on it
			continue
		}
		if err == nil {
			return conn
		}
		if ctx.Err() == nil {
			d.setFailure(err)
		}
	}
}

// Switch runs move, which calls commit to make path i the active one. If move fails, the active path is as before.
// Switch fails at once if a Redial is running, and a Redial waits for it.
func (d *Dialer) Switch(i int, move func(commit func() error) error) error {
	free := d.choosing.TryLock()
	if !free {
		return errors.New("the session is logging in again")
	}
	defer d.choosing.Unlock()
	was := d.Active()
	if err := move(func() error { return d.use(i) }); err != nil {
		restoreErr := d.use(was)
		return errors.Join(err, restoreErr)
	}
	return nil
}

// use makes path i the active one, and calls Moved if it was not.
func (d *Dialer) use(i int) error {
	d.mu.Lock()
	moved := d.active != i
	d.active = i
	d.mu.Unlock()
	if moved && d.moved != nil {
		return d.moved(i)
	}
	return nil
}

func (d *Dialer) setFailure(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failure = err
}
