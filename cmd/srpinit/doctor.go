package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/internal/wire"
)

type doctorResult struct {
	Checkups []checkupJSON `json:"checkups"`
	Failures []failureJSON `json:"failures"`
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
		fmt.Fprintf(w, "%s:\n", c.Subject)
		width := len(doctor.StepModules)
		for _, s := range c.Steps {
			width = max(width, len(s.Step))
		}
		for _, s := range c.Steps {
			fmt.Fprintf(w, "  %-*s  %-7s  %s\n", width, s.Step, s.Verdict, s.Detail)
			label := "Next:"
			for line := range strings.Lines(s.Next) {
				fmt.Fprintf(w, "%-5s %s\n", label, wire.Printable(strings.TrimSpace(line)))
				label = ""
			}
		}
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
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			exam.Cases, err = a.namedCases(args, &f)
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
			return a.withHost(cmd.Context(), func(ctx context.Context, host *attach.Host) error {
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
				_, failures := describeCheckups(required)
				return a.conclude(r, len(failures) == 0, failures)
			})
		},
	}
	a.addCaseFlags(cmd.Flags(), &f)
	addRulesFlag(cmd.Flags())
	cmd.Flags().BoolVar(&exam.Login, "login", false,
		"where the kernel would run the session, load the modules, log in and log out again")
	return cmd
}
