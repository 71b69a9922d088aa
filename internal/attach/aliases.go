package attach

import (
	"context"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/doctor/probe"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/frontend/socket"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/session"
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

// These have moved to packages backend and user.
type (
	Attachment = backend.Attachment
	Disk       = backend.Disk
	Frontend   = backend.Frontend
	Path       = backend.Path
	Service    = backend.Nexus
	Wish       = backend.AttachOptions
	Keeping    = user.RecoveryOptions
	Session    = user.Session
)

// These have moved to package backend.
const (
	Auto           = backend.Auto
	Kernel         = backend.Kernel
	Ublk           = backend.Ublk
	NBD            = backend.NBD
	Socket         = backend.Socket
	Running        = backend.Running
	Stopped        = backend.Stopped
	AfterSlowFlush = backend.AfterSlowFlush
)

// These have moved to packages backend, user and socket.
var (
	ErrAttached     = backend.ErrAttached
	ErrNoPath       = backend.ErrNoPath
	WWIDClash       = backend.WWIDClash
	UnfencedProblem = backend.UnfencedProblem
	CheckLUNs       = backend.CheckLUNs[Disk]
	Recovering      = user.Recovering
	Listen          = socket.Listen
)

// Plan is [user.Backend.Plan].
func (h *Host) Plan(ctx context.Context, targets []config.Target, o Options) ([]*Service, []error) {
	return h.User.Plan(ctx, targets, o)
}

// Open is [user.Backend.Open].
func (h *Host) Open(ctx context.Context, s *Service, k Keeping) (*Session, error) {
	return h.User.Open(ctx, s, k)
}

// Resume is [user.Backend.Resume].
func (h *Host) Resume(s *Service, disks []session.Info, clean []uint64, k Keeping) *Session {
	return h.User.Resume(s, disks, clean, k)
}

// Probe is [probe.Run].
func (h *Host) Probe(ctx context.Context, p Path) probe.Result { return probe.Run(ctx, h.User, p) }
