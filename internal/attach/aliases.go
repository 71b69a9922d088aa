package attach

import (
	"context"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
)

// This file serves the callers that do not use package errcode yet.

// Kind is an [errcode.Code], or the negative of an [errcode.Skip].
type Kind = errcode.Code

// The kinds.
const (
	Failed   = errcode.Failed
	BadInput = errcode.BadInput
	NotFound = errcode.NotFound
	Refused  = errcode.Refused
	TimedOut = errcode.TimedOut
	InUse    = errcode.InUse
	Partial  = errcode.Partial
	Denied   = -Kind(errcode.Denied)
	Held     = -Kind(errcode.Suppressed)
)

// Fail is [errcode.Wrap] or [errcode.Skipped].
func Fail(kind Kind, err error, next string) error {
	if kind < 0 {
		return errcode.Skipped(errcode.Skip(-kind), err)
	}
	return errcode.Wrap(kind, err, next)
}

// Diagnose is [errcode.Classify] and [errcode.SkipOf].
func Diagnose(err error) (kind Kind, next string) {
	if skip := errcode.SkipOf(err); skip != errcode.NotSkipped {
		return -Kind(skip), ""
	}
	return errcode.Classify(err)
}

// WithTimeout is [errcode.WithTimeout].
func WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	return errcode.WithTimeout(ctx, d)
}

// Split is [errcode.Split].
func Split(err error) []error { return errcode.Split(err) }

// Passing marks a refusal that was retryable in another process.
func Passing(err error) error {
	return errcode.Rebuild(Failed, true, err.Error(), "")
}

// Lasting is the opposite of [errcode.Retryable].
func Lasting(err error) bool { return !errcode.Retryable(err) }

// Ports is [localport.Shared].
type Ports = localport.Shared

// Resolve is [localport.LookUp].
var Resolve = localport.LookUp

// These have moved to package resolve.
type (
	// Options is [resolve.Options].
	Options = resolve.Options
	// Unit is [resolve.Unit].
	Unit = resolve.Unit
)
