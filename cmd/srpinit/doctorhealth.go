package main

import (
	"context"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/up"
)

// diagnoseFor returns the diagnosis of what an exam is about.
// It has no targets if that is a TARGET which is neither attached nor in the config file.
func (a *app) diagnoseFor(ctx context.Context, host *attach.Host, exam doctor.Exam) health.Report {
	report, sessions := a.diagnose(ctx)
	if exam.Local {
		return report
	}
	c := exam.Cases[0]
	if c.Name != "" {
		report, _, _ = a.narrow(ctx, host, report, sessions, []string{c.Name}) // the file has that name
		return report
	}
	report, _, _ = a.narrow(ctx, host, report, sessions, c.Addresses) // it need not be attached
	if c.Options.IDExt == nil {
		return report
	}
	var service health.Selection
	for _, s := range sessions {
		if s.HasIDExt(c.Options.IDExt) {
			service.AddPaths(report, func(p health.Path) bool { return p.Session == s.Name })
		}
	}
	return report.Narrow(service)
}

// addHealth ends r with a step for each finding, and returns those that decide the exit code.
func (a *app) addHealth(r *doctorResult, report health.Report, exam doctor.Exam) (failures []error) {
	r.Health = new(describeVerdict(report))
	c := checkupJSON{Subject: "the storage"}
	for i, f := range report.Findings {
		step := findingJSON{Step: doctor.StepHealth, Verdict: doctor.Broken, Detail: f.Text}
		if f.Level == health.Degraded {
			step.Verdict, step.Detail = doctor.Doubtful, "degraded: "+f.Text
		}
		if i+1 == len(report.Findings) || report.Findings[i+1].Next != f.Next { // the paths of one cable share theirs
			step.Next = f.Next
		}
		if exam.Local && a.isOptional(f) {
			step.Detail += " (optional)"
		} else {
			failures = append(failures, f.Err())
		}
		c.Steps = append(c.Steps, step)
		r.Failures = append(r.Failures, describeFailures([]error{f.Err()})...)
	}
	if len(c.Steps) == 0 {
		c.Steps = append(c.Steps, soundStep(report))
	}
	r.Checkups = append(r.Checkups, c)
	return failures
}

func soundStep(report health.Report) findingJSON {
	if len(report.Targets) == 0 {
		return findingJSON{Step: doctor.StepHealth, Verdict: doctor.Skipped, Detail: "nothing is attached or asked for"}
	}
	return findingJSON{Step: doctor.StepHealth, Verdict: doctor.Passed, Detail: "every path, disk and mount works"}
}

// isOptional reports whether a finding is only about something that the machine is up without.
func (a *app) isOptional(f health.Finding) bool {
	if f.Mount != "" {
		return slices.ContainsFunc(a.cfg.Mounts, func(m config.Mount) bool { return m.Path == f.Mount && m.Optional })
	}
	e, known := a.cfg.Entry(f.Target)
	return known && up.DesiredBy(a.cfg, "").Optional(e)
}
