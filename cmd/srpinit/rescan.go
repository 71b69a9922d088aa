package main

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/resolve"
)

func (a *app) rescanCommand() *cobra.Command {
	var o resolve.Options
	cmd := &cobra.Command{
		Use:   "rescan [WHAT...]",
		Short: "Pick up added, removed and grown LUNs",
		Long: `Rescan looks at the LUNs of the sessions that WHAT names, as for logout, or else of all that srpinit made.
A disk whose LUN has gone stays for as long as it is mounted or held.`,
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.withHost(cmd.Context(), func(ctx context.Context, host *attach.Host) error {
				chosen, missing, err := a.choose(ctx, host, args, o)
				if err != nil {
					return err
				}
				chosen = slices.DeleteFunc(chosen, func(a backend.Attachment) bool { return len(args) == 0 && !a.Ours })
				rescanned, failures := host.Rescan(ctx, chosen)
				failures = append(failures, missing...)
				a.report(failures...)
				return a.conclude(statusResult{describeSessions(rescanned, failures)}, len(failures) == 0, failures)
			})
		},
	}
	addPortFlags(cmd.Flags())
	addIDExtFlag(cmd.Flags(), &o)
	return cmd
}
