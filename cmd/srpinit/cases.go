package main

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/resolve"
)

// caseFlags describes the login that identity and doctor look at.
type caseFlags struct {
	resolve.Options
	frontend backend.Frontend
}

func (a *app) addCaseFlags(flags *pflag.FlagSet, f *caseFlags) {
	a.addLoginFlags(flags, &f.Options)
	parsedFlag(flags, &f.frontend, func(s string) (backend.Frontend, error) {
		kind := backend.Frontend(strings.ToLower(strings.TrimSpace(s)))
		if !slices.Contains(backend.Frontends, kind) {
			return "", errors.New("not auto, kernel, ublk, nbd or socket")
		}
		return kind, nil
	}, "frontend", "`KIND` of disk that the login would make: auto, kernel, ublk, nbd or socket")
}

// namedCases reads each argument as a name from the config file, or else as a TARGET.
func (a *app) namedCases(args []string, f *caseFlags) (cases []doctor.Case, err error) {
	for _, arg := range args {
		if e, ok := a.cfg.Entry(arg); ok {
			cases = append(cases, f.entryCase(e))
			continue
		}
		paths, err := resolve.ParseTargets([]string{arg})
		if err != nil {
			return nil, err
		}
		cases = append(cases, doctor.Case{
			Addresses: []string{strings.TrimSpace(arg)}, Paths: paths, Options: f.Options, Frontend: f.frontend,
		})
	}
	return cases, nil
}

// entryCase lets the flags win over the file.
func (f *caseFlags) entryCase(e config.Entry) doctor.Case {
	o := f.Options
	if len(o.LUNs) == 0 {
		o.LUNs = e.LUNs
	}
	o.IDExt, o.PKey, o.Class = cmp.Or(o.IDExt, e.IDExt), cmp.Or(o.PKey, e.PKey), cmp.Or(o.Class, e.Class)
	return doctor.Case{
		Name: e.Name, Addresses: e.Addresses, Paths: e.Paths, Options: o,
		Frontend: cmp.Or(f.frontend, backend.Frontend(e.Frontend)),
	}
}
