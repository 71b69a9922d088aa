package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/internal/wire"
)

// stepsResult is the result of up and down.
type stepsResult struct {
	DryRun bool       `json:"dry_run"`
	Steps  []stepJSON `json:"steps"`
	sessionsResult
	// Health is absent if the command has made no diagnosis.
	Health *verdictJSON `json:"health,omitempty"`
}

type stepJSON struct {
	Kind     string    `json:"kind"`
	Name     string    `json:"name"`
	Action   up.Action `json:"action"`
	Source   string    `json:"source"`
	Devices  []string  `json:"devices"`
	Optional bool      `json:"optional"`
	Degraded bool      `json:"degraded,omitempty"`
	Reason   string    `json:"reason,omitempty"`
}

// stepVerbs has each action as it was done, and as it would be.
var stepVerbs = map[up.Action][2]string{
	up.LogIn: {"logged in", "would log in"}, up.LogOut: {"logged out", "would log out"},
	up.Mount: {"mounted", "would mount"}, up.Unmount: {"unmounted", "would unmount"},
	up.Attach: {"attached", "would attach"}, up.Retire: {"retired", "would retire"},
	up.Restore: {"restored", "would restore"},
	up.Keep:    {"already up", "already up"}, up.Skip: {"skipped", "would skip"}, up.Fail: {"failed", "would fail"},
}

func (r stepsResult) writeText(w io.Writer) {
	if len(r.Steps) == 0 {
		fmt.Fprintln(w, "There is nothing to do.")
		return
	}
	fmt.Fprintln(w, "WHAT\tRESULT\tSOURCE\tDEVICES")
	for _, s := range r.Steps {
		verb, last := stepVerbs[s.Action][0], cmp.Or(strings.Join(s.Devices, " "), "-")
		if r.DryRun {
			verb = stepVerbs[s.Action][1]
		}
		switch {
		case s.Action == up.Fail && s.Optional:
			verb += " (optional)"
		case s.Action == up.Skip:
			last = "none: " + s.Reason
		case s.Degraded:
			verb += " (degraded)"
		}
		fmt.Fprintf(w, "%s %s\t%s\t%s\t%s\n", s.Kind, wire.Printable(s.Name), verb, wire.Printable(cmp.Or(s.Source, "-")),
			wire.Line(last))
	}
}

func (a *app) upCommand() *cobra.Command {
	var dry, requireAll, forgetLost bool
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Attach and mount what the config file names",
		Long: `Attach the config file's targets, and mount its file systems.

Up logs in to all the file's targets at once, and to the services that its rules allow. It mounts parent
directories before their children. It waits until --timeout for the required targets and mounts, and logs
what it is waiting for.

If you have removed a target, a LUN or a mount from the file since an earlier up, or added a deny rule, up takes
that down, unless it is in use. It leaves a drained port drained.

Up ends with the same diagnosis as "srpinit status --check". It fails if something required does not work. If
that is only degraded, it warns. It exits with code 7 instead under --require-all, or if a target has fewer
working paths than its key "paths" says.`,
		Example: "  srpinit up --dry-run\n  srpinit up --config scratch.yaml",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withReconciler(cmd.Context(), dry, func(ctx context.Context, m *up.Reconciler) ([]up.Step, error) {
				m.RequireAll, m.ForgetLost = requireAll, forgetLost
				if dry {
					return m.Plan(ctx)
				}
				return m.Up(ctx)
			})
		},
	}
	flags := cmd.Flags()
	addPortFlags(flags)
	addIdentityFlags(flags)
	addRulesFlag(flags)
	flags.BoolVar(&dry, "dry-run", false, "print the plan, and change nothing")
	flags.BoolVar(&requireAll, "require-all", false,
		"wait for every path and LUN of each required target, and exit 7 if one is missing")
	flags.BoolVar(&forgetLost, "forget-lost", false,
		"stop expecting the paths that an earlier up had, and that this one cannot bring back")
	return cmd
}

// reconcilerFor returns what follows cfg. launch says whether it may start the daemon.
func (a *app) reconcilerFor(cfg config.Config, launch bool) *up.Reconciler {
	file, _ := a.configPath()
	dir, ports := rundir.For(cfg, env.Root), new(localport.Shared)
	var rootsDir rundir.Dir
	if cfg.Service.RunDir == "" {
		rootsDir = rundir.Dir(filepath.Join(env.Root, "run/srpinit"))
	}
	return &up.Reconciler{
		RootRunDir: string(rootsDir),
		Config:     cfg, Desired: up.DesiredBy(cfg, file), Root: env.Root, RunDir: string(dir), Console: a.console(a.stderr),
		NewHost: func(log io.Writer) (*attach.Host, error) {
			m := env
			m.Shared, m.Log = ports, jsonLog(log, cfg.LogLevel)
			m.Daemon = client.Client{Dir: dir, Settings: cfg.Settings, Log: log, Supervised: !launch, ForRoot: a.forRoot}
			if a.booting && verbs.Built { // the daemon that takes its sessions over may be the static one
				cfg := cfg
				cfg.Verbs.Disabled, m.Daemon.Settings = true, append(slices.Clip(cfg.Settings), "verbs.enable=false")
				return attach.NewHost(cfg, m)
			}
			return attach.NewHost(cfg, m)
		},
	}
}

var errNoRunDir = badInput(errors.New("XDG_RUNTIME_DIR is not set"),
	"Run it as root, or choose a directory with --set run_dir=DIR.")

// checkFile fails if there is nothing for m to follow.
func (a *app) checkFile(m *up.Reconciler) error {
	if a.broken != nil {
		return badInput(a.broken, "")
	} else if !a.hasConfig() && len(a.cfg.Rules) == 0 {
		return badInput(fmt.Errorf("%s: %w", m.Desired.Name, fs.ErrNotExist), "Write it, or name another with --config.")
	}
	return nil
}

func (a *app) withReconciler(
	ctx context.Context, dry bool, do func(context.Context, *up.Reconciler) ([]up.Step, error),
) error {
	m := a.reconcilerFor(a.cfg, true)
	if err := a.checkFile(m); err != nil {
		return err
	}
	return a.runSteps(ctx, m, dry, do)
}

// runSteps runs up or down under the deadline, and prints its steps.
func (a *app) runSteps(
	ctx context.Context, m *up.Reconciler, dry bool, do func(context.Context, *up.Reconciler) ([]up.Step, error),
) error {
	if m.RunDir == "" && !dry {
		return errNoRunDir
	}
	m.Interrupt = ctx.Done()
	ctx, cancel := errcode.WithTimeout(ctx, a.cfg.Timeout)
	defer cancel()
	var diagnosis *verdictJSON
	m.Diagnosed = func(report health.Report) { diagnosis = new(describeVerdict(report)) }
	steps, err := do(ctx, m)
	if err != nil && len(steps) == 0 {
		return err
	}
	printErr := a.printResult(stepsResult{DryRun: dry, Health: diagnosis}, steps)
	err = cmp.Or(printErr, err)
	if err != nil {
		return err
	} else if verdict := m.Verdict(steps); verdict != nil {
		return reported{verdict}
	}
	return nil
}

// printResult prints r with the steps, and reports their failures.
func (a *app) printResult(r stepsResult, steps []up.Step) error {
	r.Steps = []stepJSON{}
	var sessions []backend.Attachment
	var failures []error
	for _, s := range steps {
		step := stepJSON{
			Kind: "target", Name: s.Name, Action: s.Action, Source: s.Source, Devices: append([]string{}, s.Devices...),
			Optional: s.Optional, Degraded: s.Degraded,
		}
		if s.IsMount {
			step.Kind = "mount"
		}
		if len(s.Errs) > 0 {
			step.Reason = s.Errs[0].Error()
		}
		r.Steps, sessions = append(r.Steps, step), append(sessions, s.Sessions...)
		if s.Action != up.Skip {
			failures = append(failures, s.Errs...)
		}
	}
	r.sessionsResult = describeSessions(sessions, failures)
	a.report(failures...)
	return a.print(r)
}
