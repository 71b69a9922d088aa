// Package errcode classifies failures. For any error it gives a [Code], a hint at the user's next step, and whether
// waiting can help. It knows the typed errors of the protocol packages, and other packages add what they know with
// [Wrap].
package errcode

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Code is a class of failure. The daemon's protocol carries these values, so they never change.
type Code int

// The codes.
const (
	// Failed is any failure that has no other code.
	Failed Code = 1 + iota
	// BadInput is a mistake in a flag, a TARGET or the configuration.
	BadInput
	// NotFound says that a target, a disk or a port is not there.
	NotFound
	// Refused says that the target has rejected a login.
	Refused
	// TimedOut says that no answer came in time.
	TimedOut
	// InUse says that another process, session or mount has what is needed.
	InUse
	// Partial says that only some of what was required could be done.
	Partial
)

// coded is an error that has been given a code and a hint.
type coded struct {
	error
	code Code
	hint string
	skip Skip
}

func (c *coded) Unwrap() error { return c.error }

// Wrap gives err a code and a hint, which replace any that it has. The hint may be empty.
func Wrap(code Code, err error, hint string) error {
	return &coded{error: err, code: code, hint: hint}
}

// rebuilt stands for a cause that was classified in another process.
type rebuilt struct {
	message   string
	retryable bool
}

func (r *rebuilt) Error() string { return r.message }

// Rebuild returns an error for which [Of], [Retryable], Error and [Hint] give these values.
func Rebuild(code Code, retryable bool, message, hint string) error {
	return Wrap(code, &rebuilt{message, retryable}, hint)
}

// Of returns the code of err. That of nil is Failed.
func Of(err error) Code {
	code, _ := Classify(err)
	return code
}

// Hint returns the user's next step after err, or "".
func Hint(err error) string {
	_, hint := Classify(err)
	return hint
}

// ErrDeadline is in the cause of a context from [WithTimeout].
var ErrDeadline = errors.New("timed out")

// WithTimeout is [context.WithTimeout] with a cause that has the code TimedOut and a hint.
func WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	cause := Wrap(TimedOut, fmt.Errorf("%w after %v", ErrDeadline, d), checkTarget+moreTime)
	return context.WithTimeoutCause(ctx, d, cause)
}

// WithShare is [WithTimeout] for one nth of the time that ctx has left. It sets no limit if ctx has none.
func WithShare(ctx context.Context, n int) (context.Context, context.CancelFunc) {
	deadline, ok := ctx.Deadline()
	if !ok {
		return ctx, func() {}
	}
	share := time.Until(deadline) / time.Duration(n)
	return WithTimeout(ctx, share.Round(time.Millisecond))
}

// Split returns the errors that err joins, such as those of [login.Each]. It returns nil for any other error.
func Split(err error) []error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return joined.Unwrap()
	}
	return nil
}
