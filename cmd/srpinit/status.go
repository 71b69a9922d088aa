package main

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
)

type statusResult struct{ sessionsResult }

func (r statusResult) writeText(w io.Writer) {
	if len(r.Sessions) == 0 {
		fmt.Fprintln(w, "The kernel has no SRP session.")
	}
	for _, s := range r.Sessions {
		owner := ""
		if !s.Ours {
			owner = ", made by another program"
		}
		fmt.Fprintf(w, "%s on %s is %s: %s%s, queue depth %d%s.\n", s.Path, s.Port, s.State, s.target(), s.initiator(), s.QueueDepth, owner)
		s.writeDisks(w)
	}
}

func (a *app) statusCommand() *cobra.Command {
	var check bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the kernel's sessions and their disks",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withHost(cmd.Context(), func(_ context.Context, host *attach.Host) error { return a.status(host, check) })
		},
	}
	cmd.Flags().BoolVar(&check, "check", false, "fail if a path is down or has no disks")
	return cmd
}

func (a *app) status(host *attach.Host, check bool) error {
	attached, err := host.Attached()
	if err != nil {
		return err
	}
	var failures []error
	for _, s := range attached {
		if check && (s.State != attach.Running || len(s.Disks) == 0) {
			failures = append(failures, fmt.Errorf("%s is %s, with %d disks", s.Path, s.State, len(s.Disks)))
		}
	}
	a.report(failures...)
	return a.conclude(statusResult{describeSessions(attached, failures, "")}, len(failures) == 0, failures)
}
