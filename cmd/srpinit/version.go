package main

import (
	"fmt"
	"io"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/connection/verbs"
)

type versionResult struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
	// Verbs says that userspace sessions can use an RDMA adapter.
	Verbs bool `json:"verbs"`
}

func (r versionResult) writeText(w io.Writer) {
	build := ""
	if r.Verbs {
		build = ", verbs"
	}
	fmt.Fprintf(w, "srpinit %s (%s, %s%s)\n", r.Version, r.Go, r.Platform, build)
}

// release is set by the linker when a package is built.
var release string

func version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version",
		Example: "  srpinit version",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return a.print(versionResult{version(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH, verbs.Built})
		},
	}
}
