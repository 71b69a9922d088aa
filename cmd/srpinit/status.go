package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/wire"
)

type statusResult struct {
	sessionsResult
	Health healthJSON `json:"health,omitzero"`

	screen screen
	// whats is the command's arguments. The text describes each session that one of them names.
	whats []string
}

func (a *app) statusCommand() *cobra.Command {
	var check bool
	cmd := &cobra.Command{
		Use:   "status [WHAT...]",
		Short: "Show the disks, their paths and their health",
		Long: `Show each SRP disk with its paths, and whether all that was asked for works.

Status compares what is attached with the config file, and with what up has brought up. The verdict is ok,
degraded (I/O works, but a path or something optional is missing) or failed. Each finding has a cause and a
next step. Status also shows the kernel sessions that other programs made.

WHAT limits the output and the verdict. It is any name that status prints or that logout takes: a config
name, a WWID, a device or map, a mount, a session or a port. A session's name also shows its details.

For monitoring, use --check: status then exits with 1 unless the verdict is ok.`,
		Example: "  srpinit status\n  srpinit status mpathb\n  srpinit status --check /mnt/data\n" +
			"  srpinit status --check --json",
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.withHost(cmd.Context(), func(ctx context.Context, host *attach.Host) error {
				return a.status(ctx, host, args, check)
			})
		},
	}
	cmd.Flags().BoolVar(&check, "check", false, "exit with 1 if the verdict is degraded or failed")
	return cmd
}

func (a *app) status(ctx context.Context, host *attach.Host, whats []string, check bool) error {
	report, sessions := a.diagnose(ctx)
	report, failures, err := a.narrow(ctx, host, report, sessions, whats)
	if err != nil {
		return err
	}
	if report.Unreadable != nil {
		failures = slices.Insert(failures, 0, report.Unreadable)
	}
	a.report(failures...)
	sessions = sessionsIn(report, sessions)
	if check {
		a.warnUnchecked(sessions)
		failures = append(failures, a.reportVerdict(report)...)
	}
	if len(whats) > 0 && len(report.Targets)+len(report.Mounts)+len(report.Drains) == 0 && !a.json {
		return reported{failures[0]} // a verdict on nothing would mislead
	}
	result := statusResult{
		sessionsResult: describeSessions(sessions, failures), Health: describeHealth(report),
		screen: screenOf(a.stdout), whats: whats,
	}
	return a.conclude(result, len(failures) == 0, failures)
}

// sessionsIn returns the sessions that have a path in a report.
func sessionsIn(r health.Report, sessions []backend.Attachment) []backend.Attachment {
	return slices.DeleteFunc(slices.Clone(sessions), func(s backend.Attachment) bool {
		return !slices.ContainsFunc(r.Targets, func(t health.Target) bool {
			return slices.ContainsFunc(t.Paths, func(p health.Path) bool { return p.Session == s.Name })
		})
	})
}

func (a *app) warnUnchecked(sessions []backend.Attachment) {
	for _, s := range sessions {
		if s.Unchecked != "" {
			a.log.Warn().Str("path", s.Name).Msg(wire.Line("not checked beyond the local port: " + s.Unchecked))
		}
	}
}

// reportVerdict returns the findings as failures. It reports the worst, for those who read only stderr.
func (a *app) reportVerdict(r health.Report) (failures []error) {
	for _, f := range r.Findings {
		if f.Cause != health.CauseUnreadable || r.Unreadable == nil { // that failure has been reported
			failures = append(failures, f.Err())
		}
	}
	if len(failures) == 0 {
		return nil
	}
	more := ""
	if len(failures) > 1 {
		more = fmt.Sprintf(" (and %d more)", len(failures)-1)
	}
	a.report(errcode.Wrap(errcode.Failed, fmt.Errorf("%v: %v%s", r.Level, failures[0].Error(), more), ""))
	return failures
}
