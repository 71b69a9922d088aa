// Package probe tries a userspace login, and lists the LUNs, without disturbing a live session.
package probe

import (
	"context"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/backend/user/trial"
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
	// FullSize says that a full-size packet has arrived in each direction.
	FullSize bool
	// Windows says that the path is on an adapter that has given it memory windows.
	Windows bool
	// Disks and Others are the numbers of the logical units.
	Disks, Others []uint64
	// Err, if set, belongs to the step Failed.
	Err    error
	Failed string
}

// patience is our choice: a probe's commands need no medium, so a target answers them at once.
const patience = 5 * time.Second

// Run logs in on p once with [user.Backend.DialBeside], moves a full-size packet each way, lists the LUNs and logs out.
func Run(ctx context.Context, b *user.Backend, p backend.Path) Result {
	conn, windows, err := b.DialBeside(ctx, p)
	if err != nil {
		return Result{Failed: StepLogin, Err: err}
	}
	moved, err := trial.New(conn, nil).Packets(ctx)
	s := b.Glance(conn, p, patience)
	defer s.Close()
	found := Result{QueueDepth: s.Depth(), FullSize: moved.Sent && moved.Received, Windows: windows, Failed: StepLUNs}
	switch {
	case trial.LostLargePackets(err):
		hint := "The target's link or a switch probably has a smaller MTU than the local port. Give them all the same MTU"
		if p.Adapter == "" {
			hint += ", or log in with --set path.mtu=1024"
		}
		found.Failed, found.Err = StepMTU, errcode.Wrap(errcode.Of(err), err, hint+".")
		return found
	case err == nil:
		found.Disks, found.Others, err = s.Survey(ctx, ib.MTU4096.Bytes())
	}
	if err != nil {
		found.Err = errcode.SuspectMTU(fmt.Errorf("list the LUNs: %w", err), p.Adapter != "")
	}
	return found
}
