package main

import "github.com/spf13/cobra"

// addManual does nothing in the shipped binary. The build tag "manual" replaces it.
var addManual = func(*cobra.Command) {}

// extend adds what is derived from the finished tree of commands.
func (a *app) extend(root *cobra.Command) {
	a.addCompletion(root)
	addManual(root)
}
