package login

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// Policy says how hard to try each service entry. A zero field takes its default.
type Policy struct {
	// Attempts is the most logins to one entry (3).
	Attempts int
	// Backoff is the pause after the first failure (250 ms). It doubles, and varies by half either way.
	Backoff time.Duration
}

// Our choices.
const (
	parallelLogins = 64
	maxBackoff     = 10 * time.Second
)

// Each runs attempt for all entries concurrently, repeating it while its failure is [Transient].
// It returns what connected, in the entries' order. The error names every entry that did not:
// the login as a whole has succeeded if anything is returned.
func Each[E fmt.Stringer, C any](
	ctx context.Context, p Policy, entries []E, attempt func(context.Context, E) (C, error),
) ([]C, error) {
	return fanout.Collect(parallelLogins, entries, func(entry E) (C, error) {
		conn, err := retry(ctx, p, func() (C, error) { return attempt(ctx, entry) })
		if err != nil {
			return conn, fmt.Errorf("log in to %v: %w", entry, err)
		}
		return conn, nil
	})
}

func retry[C any](ctx context.Context, p Policy, attempt func() (C, error)) (C, error) {
	first := cmp.Or(p.Backoff, defaults.LoginBackoff)
	pauses := backoff.ExponentialBackOff{
		InitialInterval: first, RandomizationFactor: 0.5, Multiplier: 2, MaxInterval: max(first, maxBackoff),
	}
	for n := 1; ; n++ {
		conn, err := attempt()
		if err == nil || !Transient(err) || n >= cmp.Or(p.Attempts, defaults.LoginAttempts) {
			if err != nil && n > 1 {
				err = fmt.Errorf("%w (tried %d times)", err, n)
			}
			return conn, err
		}
		select {
		case <-time.After(pauses.NextBackOff()):
		case <-ctx.Done():
			return conn, fmt.Errorf("%w, after: %w", context.Cause(ctx), err)
		}
	}
}

// Transient reports whether the same login could succeed later: a restarting target is first silent,
// then has no listener, then has its port disabled. Joined errors are transient if any is,
// however the join is wrapped.
func Transient(err error) bool {
	var joined interface{ Unwrap() []error }
	if errors.As(err, &joined) {
		return slices.ContainsFunc(joined.Unwrap(), Transient)
	}
	if rej, ok := errors.AsType[*RejectError](err); ok {
		return rej.Reason == srp.RejectUnableToEstablish || rej.Reason == srp.RejectInsufficientResources
	}
	if rej, ok := errors.AsType[*connection.RejectError](err); ok {
		switch rej.Reason {
		case ib.RejectNoQP, ib.RejectNoResources, ib.RejectTimeout, ib.RejectInvalidServiceID, ib.RejectStale:
			return true
		default:
			return false
		}
	}
	return errors.Is(err, connection.ErrTimeout)
}

// String names the service entry and its address.
func (t Target) String() string {
	return fmt.Sprintf("id_ext %v of controller %v at %v", t.IDExt, t.IOCGUID, t.Addr)
}
