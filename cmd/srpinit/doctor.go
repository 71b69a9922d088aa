package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/support/textwrap"
	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/internal/wire"
)

type doctorResult struct {
	Checkups []checkupJSON `json:"checkups"`
	Failures []failureJSON `json:"failures"`
	// Health is left out if a TARGET is neither attached nor in the config file.
	Health *verdictJSON `json:"health,omitempty"`

	// width is that of the text.
	width int
}

type checkupJSON struct {
	Subject string        `json:"subject"`
	Steps   []findingJSON `json:"steps"`
}

type findingJSON struct {
	Step    doctor.StepName `json:"step"`
	Verdict doctor.Verdict  `json:"verdict"`
	Detail  string          `json:"detail"`
	Next    string          `json:"next,omitempty"`
}

func describeCheckups(checkups []doctor.Checkup) (r doctorResult, failures []error) {
	r.width = textwrap.MaxWidth
	for _, c := range checkups {
		described := checkupJSON{Subject: wire.Printable(c.Subject)}
		for _, s := range c.Steps {
			next := errcode.Hint(s.Err)
			described.Steps = append(described.Steps,
				findingJSON{s.Name, s.Verdict, wire.Printable(strings.ReplaceAll(s.Detail, "\n", "; ")), next})
		}
		r.Checkups = append(r.Checkups, described)
		if c.Err() != nil {
			failures = append(failures, fmt.Errorf("%s: %w", described.Subject, c.Err()))
		}
	}
	r.Failures = describeFailures(failures)
	return r, failures
}

func (r doctorResult) writeText(w io.Writer) {
	for i, c := range r.Checkups {
		if i > 0 {
			fmt.Fprintln(w)
		}
		fmt.Fprint(w, textwrap.Fill("", c.Subject+":", r.width))
		nameWidth := len(doctor.StepModules)
		for _, s := range c.Steps {
			nameWidth = max(nameWidth, len(s.Step))
		}
		for _, s := range c.Steps {
			prefix := fmt.Sprintf("  %-*s  %-7s  ", nameWidth, s.Step, s.Verdict)
			paragraphs := []string{s.Detail}
			if len(prefix)+utf8.RuneCountInString(s.Detail) > r.width { // a step has a finding for each port or disk
				paragraphs = strings.SplitAfter(s.Detail, "; ")
			}
			r.writeParagraphs(w, prefix, paragraphs)
			r.writeParagraphs(w, "Next: ", slices.Collect(strings.Lines(s.Next)))
		}
	}
}

// writeParagraphs wraps each. The first follows prefix, and the others start below that one.
func (r doctorResult) writeParagraphs(w io.Writer, prefix string, paragraphs []string) {
	for _, text := range paragraphs {
		fmt.Fprint(w, textwrap.Fill(prefix, wire.Printable(strings.TrimSpace(text)), r.width))
		prefix = strings.Repeat(" ", len(prefix))
	}
}

func (a *app) doctorCommand() *cobra.Command {
	var f caseFlags
	var exam doctor.Exam
	cmd := &cobra.Command{
		Use:   "doctor [TARGET]",
		Short: "Find out why a disk is missing",
		Long: `Find out why a disk is missing.

Doctor checks these in order: modules, link, subnet manager (SM), partition (P_Key), path, MTU, device
management (DM), rules, login, LUNs and multipath. At the first failure it stops, says what to do next, and
exits with that failure's code.

Its last step, health, is the diagnosis of status --check. If that is degraded or failed, so is doctor.

TARGET is as for login, or a name from the config file. Without a TARGET, doctor checks the local ports, the
fabric, the attached sessions and every target in the config file. An optional target does not affect the
exit code.

Doctor disturbs no session. If the target is attached, doctor inspects that session. Otherwise it logs in
without disconnecting any other channel, and sends only REPORT LUNS and INQUIRY. The kernel cannot log in that
way. So where the kernel would run the session, doctor logs in only with --login.`,
		Example: `  srpinit doctor
  srpinit doctor 192.0.2.2:5555
  srpinit doctor 0002c90300a1b2c0 --login`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return a.doctor(cmd.Context(), args, &f, exam) },
	}
	a.addCaseFlags(cmd.Flags(), &f)
	addRulesFlag(cmd.Flags())
	cmd.Flags().BoolVar(&exam.Login, "login", false,
		"where the kernel would run the session, load the modules, log in and log out again")
	return cmd
}

func (a *app) doctor(ctx context.Context, args []string, f *caseFlags, exam doctor.Exam) (err error) {
	exam.Cases, err = a.namedCases(args, f)
	if err != nil {
		return err
	}
	var optional []bool // of each of the file's paths, whose checkups come last
	exam.Local = len(args) == 0
	if exam.Local {
		for _, e := range a.cfg.Targets {
			exam.Cases = append(exam.Cases, f.entryCase(e))
			optional = append(optional, slices.Repeat([]bool{up.DesiredBy(a.cfg, "").Optional(e)}, len(e.Paths))...)
		}
	}
	// The diagnosis comes first, so that it sees no session of --login. It has its own deadline, as has the exam.
	var report health.Report
	err = a.withHost(ctx, func(ctx context.Context, host *attach.Host) error {
		report = a.diagnoseFor(ctx, host, exam)
		return nil
	})
	if err != nil {
		return err
	}
	return a.withHost(ctx, func(ctx context.Context, host *attach.Host) error {
		checkups := doctor.Run(ctx, host, exam)
		var required []doctor.Checkup
		for i := range checkups {
			if n := i - (len(checkups) - len(optional)); n >= 0 && optional[n] {
				checkups[i].Subject += " (optional)"
			} else {
				required = append(required, checkups[i])
			}
		}
		r, _ := describeCheckups(checkups)
		r.width = textwrap.Width(a.stdout)
		_, failures := describeCheckups(required)
		if exam.Local || len(report.Targets) > 0 {
			failures = append(failures, a.addHealth(&r, report, exam)...)
		}
		return a.conclude(r, len(failures) == 0, failures)
	})
}
