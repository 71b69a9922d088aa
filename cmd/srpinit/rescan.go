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
		Short: "Find added, removed and resized LUNs",
		Long: `Find LUNs that a target has added, removed, resized or write-protected. The daemon does that within a minute.

WHAT names sessions, as for logout. Without it, rescan checks every session that srpinit made or that up reused.
If a LUN has gone or shrunk, its disk stays for as long as it is mounted or held open.`,
		Example: "  srpinit rescan\n  srpinit rescan /dev/sdb",
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.withHost(cmd.Context(), func(ctx context.Context, host *attach.Host) error {
				chosen, missing, err := a.choose(ctx, host, args, o)
				if err != nil {
					return err
				}
				chosen = slices.DeleteFunc(chosen, func(a backend.Attachment) bool {
					return len(args) == 0 && !attach.Tended(a)
				})
				rescanned, failures := host.Rescan(ctx, chosen)
				failures = append(failures, missing...)
				a.report(failures...)
				return a.conclude(rescanResult{describeSessions(rescanned, failures)}, len(failures) == 0, failures)
			})
		},
	}
	addPortFlags(cmd.Flags())
	addIDExtFlag(cmd.Flags(), &o)
	return cmd
}
