package redial_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/backend/user/redial"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

const headStart = 500 * time.Millisecond

var errRefused = errors.New("refused")

// behaviour is how a path answers its nth attempt, counted from 0. With nil, the login succeeds.
type behaviour func(ctx context.Context, n int) error

func works(context.Context, int) error { return nil }

func refuses(context.Context, int) error { return errRefused }

func silent(ctx context.Context, _ int) error {
	<-ctx.Done()
	return ctx.Err()
}

// late succeeds only when the race is over, as a login does whose reply was already on its way.
func late(ctx context.Context, _ int) error {
	<-ctx.Done()
	return nil
}

// rig is a Dialer whose paths follow a script. Each has a real connection ready, so a login takes no time.
type rig struct {
	*redial.Dialer
	paths []behaviour
	conns []*login.Conn
	start time.Time

	mu       sync.Mutex
	attempts [][]time.Duration // by path, since start
	running  int
	moves    []int
	moveErr  error // for the next move
}

// run gives test a Dialer that knows cfg.Paths of the paths, or all if that is 0.
func run(t *testing.T, cfg redial.Config, paths []behaviour, test func(*testing.T, *rig)) {
	t.Helper()
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		b.Serve(target.Config{})
		r := &rig{paths: paths, attempts: make([][]time.Duration, len(paths))}
		for range paths {
			conn, err := login.Dial(t.Context(), b.Initiator.CM(), testbed.Identity, testbed.Entry,
				login.Config{Multichannel: true})
			check.NoError(t, err)
			r.conns = append(r.conns, conn)
		}
		if cfg.Paths == 0 {
			cfg.Paths = len(paths)
		}
		cfg.Dial, cfg.Moved = r.dial, r.moved
		r.Dialer, r.start = redial.New(cfg), time.Now()
		test(t, r)
	})
}

func (r *rig) dial(ctx context.Context, path int) (*login.Conn, error) {
	r.mu.Lock()
	n := len(r.attempts[path])
	r.attempts[path] = append(r.attempts[path], time.Since(r.start))
	r.running++
	r.mu.Unlock()

	err := r.paths[path](ctx, n)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.running--
	if err != nil {
		return nil, err
	}
	return r.conns[path], nil
}

func (r *rig) moved(path int) error {
	err := r.moveErr
	r.moves, r.moveErr = append(r.moves, path), nil
	return err
}

// wantLogin redials, and checks which path wins and how long that takes.
func (r *rig) wantLogin(t *testing.T, path int, after time.Duration) {
	t.Helper()
	start := time.Now()
	conn, err := r.Redial(t.Context())
	check.NoError(t, err)
	check.That(t, conn == r.conns[path], "the connection is not that of path %d", path)
	check.NoError(t, conn.Err())
	check.Equal(t, r.Active(), path)
	check.Equal(t, time.Since(start).Truncate(10*time.Millisecond), after)
	check.Equal(t, r.running, 0)
}

func TestTheActivePathIsTriedFirst(t *testing.T) {
	for active := range 3 {
		run(t, redial.Config{Active: active}, []behaviour{works, works, works}, func(t *testing.T, r *rig) {
			r.wantLogin(t, active, 0)
			want := make([][]time.Duration, 3)
			want[active] = []time.Duration{0}
			check.DeepEqual(t, r.attempts, want)
			check.Equal(t, len(r.moves), 0)
		})
	}
}

func TestABadPathDelaysNoOtherBeyondTheHeadStart(t *testing.T) {
	for name, paths := range map[string][]behaviour{
		"silent":   {silent, silent, works},
		"refusing": {refuses, refuses, works},
		"both":     {refuses, silent, works},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, redial.Config{}, paths, func(t *testing.T, r *rig) {
				r.wantLogin(t, 2, headStart)
				r.wantLogin(t, 2, 0)
				check.DeepEqual(t, r.moves, []int{2})
			})
		})
	}
}

func TestOnlyOneOfSeveralLoginsStaysOpen(t *testing.T) {
	slow := func(context.Context, int) error {
		time.Sleep(time.Second) // so that every path has begun
		return nil
	}
	for _, paths := range [][]behaviour{{slow, late, late}, {late, slow, late}, {slow, slow, slow}} {
		run(t, redial.Config{Active: 1}, paths, func(t *testing.T, r *rig) {
			conn, err := r.Redial(t.Context())
			check.NoError(t, err)
			check.That(t, conn == r.conns[r.Active()], "the connection is not that of the active path")
			for i, c := range r.conns {
				check.That(t, (c.Err() == nil) == (c == conn), "path %d has the error %v", i, c.Err())
			}
		})
	}
}

func TestARefusalIsRetriedAfterAPause(t *testing.T) {
	const refusals = 50
	mended := func(_ context.Context, n int) error {
		if n < refusals {
			return errRefused
		}
		return nil
	}
	run(t, redial.Config{}, []behaviour{mended}, func(t *testing.T, r *rig) {
		_, err := r.Redial(t.Context())
		check.NoError(t, err)
		times := r.attempts[0]
		check.Equal(t, len(times), refusals+1)
		for i := range refusals {
			pause := times[i+1] - times[i]
			check.That(t, pause >= 100*time.Millisecond && pause <= 300*time.Millisecond, "a pause of %v", pause)
		}
	})
}

func TestFailureIsTheLastRealOne(t *testing.T) {
	run(t, redial.Config{}, []behaviour{refuses, silent}, func(t *testing.T, r *rig) {
		cause := errors.New("enough")
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Minute, cause)
		defer cancel()
		_, err := r.Redial(ctx)
		check.ErrorIs(t, err, cause)
		check.Equal(t, r.Active(), 0)
		check.ErrorIs(t, r.Failure(), errRefused) // not the silent path's cancellation

		r.Notify(session.Failing, cause)
		check.ErrorIs(t, r.Failure(), errRefused)
		r.Notify(session.Running, nil)
		check.NoError(t, r.Failure())
	})
}

func TestAStandbyPathIsAvoided(t *testing.T) {
	standby := fmt.Errorf("LUN 0: %w", session.ErrStandby)
	run(t, redial.Config{}, []behaviour{works, works}, func(t *testing.T, r *rig) {
		r.Notify(session.Paused, standby)
		r.wantLogin(t, 1, 0)

		r.Notify(session.Running, nil)
		r.Notify(session.Paused, session.ErrTimeout)
		r.wantLogin(t, 1, 0)

		r.Notify(session.Paused, standby)
		r.Notify(session.Failing, session.ErrTimeout)
		r.wantLogin(t, 0, 0)
		check.DeepEqual(t, r.moves, []int{1, 0})
	})
	run(t, redial.Config{}, []behaviour{works, silent}, func(t *testing.T, r *rig) {
		r.Notify(session.Paused, standby)
		r.wantLogin(t, 0, headStart) // it may be active again by now
	})
}

func TestALoginIsNotUsedIfTheMoveFails(t *testing.T) {
	run(t, redial.Config{}, []behaviour{silent, works}, func(t *testing.T, r *rig) {
		errRecord := errors.New("cannot write the record")
		r.moveErr = errRecord
		conn, err := r.Redial(t.Context())
		check.ErrorIs(t, err, errRecord)
		check.ErrorIs(t, r.Failure(), errRecord)
		check.That(t, conn == nil && r.conns[1].Err() != nil, "the login is still open")
		check.Equal(t, r.Active(), 0)
		check.DeepEqual(t, r.moves, []int{1, 0})
	})
}

func TestANewPathRestartsTheRace(t *testing.T) {
	run(t, redial.Config{Paths: 1}, []behaviour{silent, works}, func(t *testing.T, r *rig) {
		time.AfterFunc(time.Second, func() { r.Grow(1) })
		time.AfterFunc(time.Minute, func() { r.Grow(2) })
		_, err := r.Redial(t.Context())
		check.ErrorIs(t, err, context.Canceled)
		check.Equal(t, time.Since(r.start), time.Minute)
		r.wantLogin(t, 1, headStart)
	})
}
