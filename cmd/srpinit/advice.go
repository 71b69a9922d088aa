package main

import (
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/srpinit/srpinit/internal/advice"
)

// advice describes the running command. Before its flags have been parsed, it has none.
func (a *app) advice() advice.Command { return a.command }

func describeCommand(cmd *cobra.Command) advice.Command {
	c := advice.Command{FollowsFile: slices.Contains([]string{"up", "down", "daemon"}, cmd.Name())}
	cmd.Flags().VisitAll(func(f *pflag.Flag) { c.Flags = append(c.Flags, f.Name) })
	return c
}
