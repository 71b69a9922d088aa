package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/internal/wire"
)

func (a *app) downCommand() *cobra.Command {
	var dry, force bool
	cmd := &cobra.Command{
		Use:   "down",
		Short: "Unmount and log out of what the config file names",
		Long: `Unmount the config file's mounts, and log out of its targets.

Down undoes up, in reverse order. It also releases the logical volumes and LUKS containers on the disks.
It leaves alone whatever is in use, and then exits with code 6.
It does not log out sessions that other programs made.

If the config file is broken or missing, down takes down what earlier runs recorded for that file.
A running daemon does not attach or mount any of it again until the next "srpinit up".`,
		Example: "  srpinit down --dry-run\n  srpinit down",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			m := a.reconcilerFor(a.cfg, true)
			if err := a.checkFile(m); err != nil && !m.HasRecord() {
				return err
			} else if err != nil { // a shutdown must not depend on the file
				a.log.Warn().Msg(wire.Line("cannot use the config file, " +
					"so taking down what earlier runs recorded for it: " + err.Error()))
			}
			return a.runSteps(cmd.Context(), m, dry, func(ctx context.Context, m *up.Reconciler) ([]up.Step, error) {
				return m.Down(ctx, force, dry)
			})
		},
	}
	flags := cmd.Flags()
	addPortFlags(flags)
	addRulesFlag(flags)
	flags.BoolVar(&dry, "dry-run", false, "print the plan, and change nothing")
	flags.BoolVar(&force, "force", false, "unmount and log out even if that loses data")
	return cmd
}
