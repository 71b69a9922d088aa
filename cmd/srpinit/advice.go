package main

import (
	"slices"

	"github.com/spf13/pflag"

	"github.com/srpinit/srpinit/internal/advice"
)

// advice describes the running command. Before its flags have been parsed, it has none.
func (a *app) advice() (c advice.Command) {
	flags := a.sources.Flags
	if flags == nil {
		return c
	}
	c.FollowsFile = slices.Contains([]string{"up", "down", "daemon"}, flags.Name())
	flags.VisitAll(func(f *pflag.Flag) { c.Flags = append(c.Flags, f.Name) })
	return c
}

// advising is a result that holds next steps.
type advising interface {
	// fitAdvice changes them in place.
	fitAdvice(c advice.Command)
}

func fitFailures(c advice.Command, failures []failureJSON) {
	for i := range failures {
		failures[i].Next = c.Fit(failures[i].Next)
	}
}

func (r sessionsResult) fitAdvice(c advice.Command) { fitFailures(c, r.Failures) }
func (r listResult) fitAdvice(c advice.Command)     { fitFailures(c, r.Failures) }
func (r identityResult) fitAdvice(c advice.Command) { fitFailures(c, r.Failures) }

func (r doctorResult) fitAdvice(c advice.Command) {
	fitFailures(c, r.Failures)
	for _, checkup := range r.Checkups {
		for i := range checkup.Steps {
			checkup.Steps[i].Next = c.Fit(checkup.Steps[i].Next)
		}
	}
}
