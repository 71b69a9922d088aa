package client

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/errcode"
)

// afterOldDaemon is the next step when the running daemon lacks something that this release has.
const afterOldDaemon = "The daemon is of an earlier release. Stop it, and run the command again. The disks stay."

// explainOldDaemon gives a next step to the refusal of a newer operation, which has only its text.
// The first release calls itself a service there, and later ones a daemon.
func explainOldDaemon(err error) error {
	if err != nil && strings.Contains(err.Error(), ` has no operation "`) {
		return errcode.Wrap(errcode.Failed, err, afterOldDaemon)
	}
	return err
}

// checkSocket fails if a session's socket has been deleted. A daemon of the first release does not make it again.
func checkSocket(a backend.Attachment) error {
	if a.Socket == "" {
		return nil
	}
	info, err := os.Lstat(a.Socket)
	if errors.Is(err, fs.ErrNotExist) || err == nil && info.Mode().Type() != fs.ModeSocket {
		return errcode.Wrap(errcode.Failed, fmt.Errorf("its socket %q has been deleted", a.Socket), afterOldDaemon)
	}
	return nil
}

// completeOldListing adds what a daemon of the first release does not say of a session: that its socket has gone,
// and that a check has not been made.
func completeOldListing(a *backend.Attachment, checked bool) {
	if len(a.PathStates) > 0 || a.State == backend.Stopped {
		return
	}
	if checked {
		a.Unchecked = "the daemon is of an earlier release, which checks neither spare paths nor LUNs"
	}
	err := checkSocket(*a)
	if err == nil {
		return
	}
	for i, d := range a.Disks {
		if d.Problem == "" {
			a.Disks[i].Fault, a.Disks[i].Problem = backend.FaultExport, err.Error()
		}
	}
}

// LacksVerbs reports whether a daemon runs that was built without verbs, as earlier releases are.
func (c Client) LacksVerbs(ctx context.Context) bool {
	answer, err := c.call(ctx, api.Request{Operation: api.OpAttached})
	return err == nil && !answer.Verbs
}
