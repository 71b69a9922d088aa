package attach

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Probe is what a login that only looks has found.
type Probe struct {
	// QueueDepth is zero unless the login worked.
	QueueDepth int
	// Disks and Others are the numbers of the logical units.
	Disks, Others []uint64
	// Err, if set, belongs to the step Failed.
	Err    error `json:"-"`
	Failed StepName
}

// probePatience is our choice: a probe's commands need no medium, so a target answers them at once.
const probePatience = 5 * time.Second

// Probe logs in on p once, lists the LUNs and logs out. It asks the target to keep other
// channels with the same port IDs, and takes no claim, so it neither evicts a session nor holds a login up.
func (h *Host) Probe(ctx context.Context, p backend.Path) Probe {
	s, err := h.User.OpenBeside(ctx, p, probePatience)
	if err != nil {
		return Probe{Failed: StepLogin, Err: err}
	}
	defer s.Close()
	found := Probe{QueueDepth: s.Depth(), Failed: StepLUNs}
	if found.Disks, found.Others, err = s.Survey(ctx, ib.MTU256.Bytes()); err != nil {
		found.Err = errcode.SuspectMTU(fmt.Errorf("list the LUNs: %w", err))
		return found
	}
	// The same commands again, so that only the size of the packets can be at fault.
	_, _, err = s.Survey(ctx, ib.MTU4096.Bytes())
	if kind := errcode.Of(err); kind == errcode.TimedOut || errors.Is(err, connection.ErrDisconnected) {
		found.Failed, found.Err = StepMTU, errcode.SuspectMTU(fmt.Errorf("the login and small replies work, but a reply of %d bytes does not arrive: %w", ib.MTU4096.Bytes(), err))
	} else if err != nil {
		found.Err = fmt.Errorf("list the LUNs: %w", err)
	}
	return found
}

// probeOwn leaves the port to the resident service if that runs.
func (h *Host) probeOwn(ctx context.Context, p backend.Path) Probe {
	if h.resident != nil {
		if found, ok := h.resident.Probe(ctx, p); ok {
			return found
		}
	}
	return h.Probe(ctx, p)
}
