package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

func (a *app) flushCommand() *cobra.Command {
	return &cobra.Command{
		Use: blockdev.FlushCommand + " DEVICE", Short: "Flush a device for logout, and print any failure",
		Hidden: true, Args: cobra.ExactArgs(1),
		Run: func(_ *cobra.Command, args []string) {
			if err := blockdev.FlushHere(args[0]); err != nil {
				fmt.Fprint(a.stdout, err)
			}
		},
	}
}
