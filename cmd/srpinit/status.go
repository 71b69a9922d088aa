package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire"
)

type statusResult struct{ sessionsResult }

func (r statusResult) writeText(w io.Writer) {
	if len(r.Sessions) == 0 && len(r.Failures) == 0 {
		fmt.Fprintln(w, "There is no SRP session.")
	}
	for _, s := range r.Sessions {
		owner := ""
		if !s.Ours {
			owner = ", made by another program"
		}
		fmt.Fprintf(w, "%s on %s is %s: %s%s%s.\n", s.Path, s.Port, s.State, s.target(), s.initiator(), owner)
		fmt.Fprintf(w, "Queue depth %d, reconnects %d, retries %d.\n", s.QueueDepth, s.Reconnects, s.Retries)
		if s.Channels > 0 {
			fmt.Fprintf(w, "Channels: %d.\n", s.Channels)
		}
		if len(s.Addresses) > 1 {
			fmt.Fprintf(w, "It fails over between %s.\n", strings.Join(s.Addresses, ", "))
		}
		if s.Reason != "" {
			fmt.Fprintf(w, "Reason: %s.\n", wire.Line(s.Reason))
		}
		s.writeDisks(w)
	}
}

func (a *app) statusCommand() *cobra.Command {
	var check bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the sessions and their disks",
		Long: `Show each SRP session, its state and its disks.

Status also shows the kernel sessions that other programs made. For monitoring, use --check: status then
fails if a path is down, or if a disk is missing or failing.`,
		Example: "  srpinit status\n  srpinit status --check --json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withHost(cmd.Context(), func(ctx context.Context, host *attach.Host) error {
				return a.status(ctx, host, check)
			})
		},
	}
	cmd.Flags().BoolVar(&check, "check", false, "fail if a path is down, or a disk is missing or failing")
	return cmd
}

func (a *app) status(ctx context.Context, host *attach.Host, check bool) error {
	attached, failures, _ := a.choose(ctx, host, nil, resolve.Options{}) // nothing is named
	attached = host.Kernel.CheckPaths(ctx, attached)
	for _, s := range attached {
		if check && s.Unchecked != "" {
			a.log.Warn().Str("path", s.Name).Msg(wire.Line("not checked beyond the local port: " + s.Unchecked))
		}
		working := len(slices.DeleteFunc(slices.Clone(s.Disks), func(d backend.Disk) bool { return d.Problem != "" }))
		if check && (s.State != backend.Running || working < max(len(s.Disks), 1)) {
			failures = append(failures, fmt.Errorf("%s is %s, and %d of its %d disks work", s.Name, s.State, working,
				len(s.Disks)))
		}
	}
	a.report(failures...)
	return a.conclude(statusResult{describeSessions(attached, failures)}, len(failures) == 0, failures)
}
