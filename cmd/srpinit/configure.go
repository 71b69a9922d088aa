package main

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/localport/trace"
	"github.com/srpinit/srpinit/internal/wire"
)

const defaultConfig = "/etc/srpinit/config.yaml"

// The commands that read the default file. The second kind must work while it is broken.
var (
	configured = []string{"up", "down", "daemon", "list", "login", "bench", "identity", "doctor", "show", "report"}
	tolerant   = []string{"status", "stats", "logout", "rescan", "reservation", "at-shutdown"}
)

// nameOf returns a command's name in those lists. The subcommands of reservation count as one.
func nameOf(cmd *cobra.Command) string {
	if cmd.HasParent() && cmd.Parent().Name() == "reservation" {
		return cmd.Parent().Name()
	}
	return cmd.Name()
}

// configPath returns the file that is named, or else the default, which need not exist.
func (a *app) configPath() (path string, named bool) {
	path = cmp.Or(a.sources.File, os.Getenv(config.FileVariable))
	absolute, _ := filepath.Abs(cmp.Or(path, filepath.Join(env.Root, defaultConfig))) // reading it fails too
	return absolute, path != ""
}

// hasConfig reports whether there is a file to read.
func (a *app) hasConfig() bool {
	path, named := a.configPath()
	_, err := os.Lstat(path)
	return named || !errors.Is(err, fs.ErrNotExist)
}

// load reads all sources afresh, with the file or without.
func (a *app) load(withFile bool) (config.Config, error) { return config.Load(a.sourcesWith(withFile)) }

func (a *app) sourcesWith(withFile bool) config.Sources {
	sources := a.sources
	sources.File = ""
	if withFile && a.hasConfig() {
		sources.File, _ = a.configPath()
	}
	return sources
}

// usesFile reports whether cmd has a use for the config file.
func (a *app) usesFile(cmd *cobra.Command) bool {
	isService := slices.ContainsFunc([]string{"unsupervised", "on-demand", "for-root"}, cmd.Flags().Changed)
	return !isService && (a.sources.File != "" || slices.Contains(tolerant, nameOf(cmd)) ||
		slices.Contains(configured, nameOf(cmd)))
}

// goOnWithout fails unless cmd can do without the config file, which err says is broken.
func (a *app) goOnWithout(cmd *cobra.Command, err error) error {
	switch _, named := a.configPath(); {
	case slices.Contains([]string{"daemon", "down", "report"}, nameOf(cmd)):
		a.broken = err
	case nameOf(cmd) == "show": // without the file, it would show what is not in force
		return badInput(err, "")
	case !named && (slices.Contains(tolerant, nameOf(cmd)) || errors.Is(err, fs.ErrPermission) && nameOf(cmd) != "up"):
		a.cfg.Warnings = append(a.cfg.Warnings, "continuing without the config file: "+err.Error())
		if !errors.Is(err, fs.ErrPermission) {
			a.broken = err
		}
	default:
		return badInput(err, "")
	}
	return nil
}

func (a *app) configure(cmd *cobra.Command, _ []string) (err error) {
	a.sources.Flags = cmd.Flags()
	a.command = describeCommand(cmd)
	// Good sources are read only once: rules from a pipe would be empty the second time, and so allow everything.
	var broken error
	a.cfg, a.origins, broken = config.Explain(a.sourcesWith(a.usesFile(cmd)))
	if broken != nil {
		a.cfg, err = a.load(false)
		if err != nil {
			return err
		}
	}
	a.started = true
	if broken != nil {
		if err := a.goOnWithout(cmd, broken); err != nil {
			return err
		}
	}
	a.log = a.newLog(a.stderr, a.cfg.LogLevel)
	for _, warning := range a.cfg.Warnings {
		a.log.Warn().Msg(wire.Line(warning))
	}
	if a.tracePath == "" {
		return nil
	}
	a.trace, err = trace.Create(a.tracePath)
	if err != nil {
		return badInput(err, "Choose another file for --trace.")
	}
	return nil
}
