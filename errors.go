package srpinit

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/advice"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/session"
)

// The classes of failure, for [errors.Is]. An error about several targets matches the class of each.
// Some errors are in no class.
var (
	// ErrInvalid is a mistake in a TARGET, the [Config] or an argument.
	ErrInvalid = errors.New("invalid input")
	// ErrNotFound says that a host, a service or a disk is not there.
	ErrNotFound = errors.New("not found")
	// ErrRefused says that the target has rejected the login.
	ErrRefused = errors.New("login refused")
	// ErrTimeout says that no answer came in time.
	ErrTimeout = errors.New("timed out")
	// ErrInUse says that a login could evict a live session, or that another process has the local UDP port.
	ErrInUse = errors.New("in use")
	// ErrPartial says that [Client.Disks] has returned some disks, but that something else is missing.
	ErrPartial = errors.New("some disks are missing")
)

var classes = map[errcode.Code]error{
	errcode.BadInput: ErrInvalid,
	errcode.NotFound: ErrNotFound,
	errcode.Refused:  ErrRefused,
	errcode.TimedOut: ErrTimeout,
	errcode.InUse:    ErrInUse,
}

// Error is a failure of this package. It wraps its causes, so [errors.Is] and [errors.As] also find a context's
// error, [net.ErrClosed], and the errors of the other packages, such as [session.CommandError].
type Error struct {
	cause     error
	classes   []error
	hint      string
	retryable bool
	partial   bool
}

// Error says what has failed, with a line for each failure if there are several.
func (e *Error) Error() string {
	if e.cause == nil {
		return "unknown error"
	}
	return e.cause.Error()
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.cause }

// Is reports whether e is in a class, such as [ErrInUse].
func (e *Error) Is(class error) bool {
	return slices.Contains(e.classes, class) || e.partial && class == ErrPartial
}

// Retryable reports whether the request may succeed later although nobody acts.
// Of several failures, one such is enough.
func (e *Error) Retryable() bool { return e.retryable }

// Hint returns the next step for a person, or "". Its wording may change in any release.
func (e *Error) Hint() string { return e.hint }

// newError classifies failures, of which there is at least one.
func newError(failures ...error) *Error {
	e := &Error{cause: errors.Join(failures...)}
	for _, err := range failures {
		code, hint, retryable := classify(err)
		if class := classes[code]; class != nil {
			e.classes = append(e.classes, class)
		}
		if e.hint == "" {
			e.hint = fitHint(hint)
		}
		e.retryable = e.retryable || retryable
	}
	return e
}

// contextError is newError for a call that took ctx. If ctx has ended, the result matches its error.
func contextError(ctx context.Context, failures []error) *Error {
	if err := ctx.Err(); err != nil && !errors.Is(errors.Join(failures...), err) {
		failures = append(slices.Clip(failures), err)
	}
	return newError(failures...)
}

// classify adds to [errcode.Classify] the failures that only a caller of the library meets.
func classify(err error) (code errcode.Code, hint string, retryable bool) {
	switch {
	case errors.Is(err, net.ErrClosed), errors.Is(err, context.Canceled), errors.Is(err, errors.ErrUnsupported):
		return errcode.Failed, "", false
	case errors.Is(err, fs.ErrInvalid):
		return errcode.BadInput, "", false
	case errors.Is(err, session.ErrChanged):
		return errcode.Failed, "Check the target's LUN mapping. Client.Disks returns the disk that is there now.", false
	case errors.Is(err, session.ErrUnfenced):
		return errcode.Failed, "Make sure that the target has ended the old write, and then open a new Client.", false
	}
	code, hint = errcode.Classify(err)
	if code == errcode.Failed && errors.Is(err, context.DeadlineExceeded) {
		return errcode.TimedOut, "Check that the target is up, or allow more time.", true
	}
	return code, hint, errcode.Retryable(err)
}

var libraryWords = strings.NewReplacer(
	"--set ", "the tunable ",
	"run `srpinit rescan`", "call Client.Disks",
	"Run `srpinit rescan`", "Call Client.Disks",
)

// fitHint rewrites a hint for a caller that has tunables, but no flags.
func fitHint(hint string) string { return libraryWords.Replace(advice.Command{}.Fit(hint)) }
