package main

import (
	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

func (a *app) flushCommand() *cobra.Command {
	return &cobra.Command{
		Use: blockdev.FlushCommand + " DEVICE...", Short: "Flush devices for logout, and print each one's result",
		Hidden: true, Args: cobra.MinimumNArgs(1),
		Run: func(_ *cobra.Command, paths []string) { blockdev.ServeFlush(a.stdout, paths) },
	}
}
