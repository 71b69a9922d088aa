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
		Long: `Down undoes up, in reverse. It leaves what is in use, with exit 6, and the sessions of other programs.
If the file is broken or gone, it takes down what that has brought up.
A daemon that follows the file leaves it down until the next up.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			m := a.reconcilerFor(a.cfg, true)
			if err := a.checkFile(m); err != nil && !m.HasRecord() {
				return err
			} else if err != nil { // a shutdown must not depend on the file
				a.log.Warn().Msg(wire.Line("taking down what the file has brought up, without reading it: " + err.Error()))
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
