// Package probe tries a userspace login, and lists the LUNs, without disturbing a live session.
package probe

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// The steps at which a probe can fail, as doctor names them.
const (
	StepLogin = "login"
	StepLUNs  = "LUNs"
	StepMTU   = "MTU"
)

// Result is what a probe has found.
type Result struct {
	// QueueDepth is zero unless the login worked.
	QueueDepth int
	// Disks and Others are the numbers of the logical units.
	Disks, Others []uint64
	// Err, if set, belongs to the step Failed.
	Err    error
	Failed string
}

// patience is our choice: a probe's commands need no medium, so a target answers them at once.
const patience = 5 * time.Second

// Run logs in on p once with [user.Backend.OpenBeside], lists the LUNs and logs out.
func Run(ctx context.Context, b *user.Backend, p backend.Path) Result {
	s, err := b.OpenBeside(ctx, p, patience)
	if err != nil {
		return Result{Failed: StepLogin, Err: err}
	}
	defer s.Close()
	found := Result{QueueDepth: s.Depth(), Failed: StepLUNs}
	found.Disks, found.Others, err = s.Survey(ctx, ib.MTU256.Bytes())
	if err != nil {
		found.Err = errcode.SuspectMTU(fmt.Errorf("list the LUNs: %w", err))
		return found
	}
	// The same commands again, so that only the size of the packets can be at fault.
	large := ib.MTU4096.Bytes()
	_, _, err = s.Survey(ctx, large)
	switch {
	case errcode.Of(err) == errcode.TimedOut || errors.Is(err, connection.ErrDisconnected):
		err = fmt.Errorf("the login and small replies work, but a reply of %d bytes does not arrive: %w", large, err)
		found.Failed, found.Err = StepMTU, errcode.SuspectMTU(err)
	case err != nil:
		found.Err = fmt.Errorf("list the LUNs: %w", err)
	}
	return found
}
