package attach

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
)

// blameDaemon says so if the daemon has failed on the way to an adapter, and lacks the verbs that this program has.
// Such a daemon may still succeed with srpinit's own RoCE, so it is asked first.
func (h *Host) blameDaemon(ctx context.Context, targets []config.Target, failures []error) []error {
	isFailure := func(err error) bool { return errcode.SkipOf(err) == errcode.NotSkipped }
	needsVerbs := func(t config.Target) bool { return h.Resolver.MayUseVerbs(ctx, t) }
	if !slices.ContainsFunc(failures, isFailure) || !slices.ContainsFunc(targets, needsVerbs) {
		return failures
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), daemonTime) // the failure may have used the time up
	defer cancel()
	if !h.Daemon.LacksVerbs(ctx) {
		return failures
	}
	for i, err := range failures {
		if isFailure(err) {
			failures[i] = errcode.Wrap(errcode.Of(err), fmt.Errorf("the running daemon cannot use an RDMA adapter: %w", err),
				fmt.Sprintf("It is the static build, or an earlier release. Stop process %s, and run the command again. "+
					"The disks stay. If systemd runs the daemon, install the package srpinit-verbs.", h.Daemon.Dir.Daemon()))
		}
	}
	return failures
}

// daemonTime is our choice: a daemon lists its sessions at once.
const daemonTime = 2 * time.Second
