package main

import (
	"context"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
)

// loginArgument is an argument of login.
type loginArgument struct {
	text string
	// drained is the drained port that it names, if any.
	drained string
	// target is nil if it names only a port.
	target *config.Target
}

func readLoginArguments(ctx context.Context, host *attach.Host, args []string) (read []loginArgument, _ error) {
	for _, text := range args {
		port, err := host.DrainNamed(ctx, text)
		if err != nil {
			return nil, err
		}
		argument := loginArgument{text: text, drained: port}
		targets, err := resolve.ParseTargets([]string{text})
		if err != nil && len(host.Config.Targets) > 0 {
			err = badInput(err, errcode.Hint(err)+" No target of the config file has that name either.")
		}
		if local := host.CheckNotLocal(text); local != nil {
			err = local
		}
		switch {
		case err != nil && port == "":
			return nil, err
		case err == nil && host.CheckNotLocal(port) == nil:
			argument.target = &targets[0]
		}
		read = append(read, argument)
	}
	return read, nil
}

// undrained is what a login has done by ending drains.
type undrained struct {
	ports    []string
	sessions []backend.Attachment
	failures []error
	// rest is the TARGETs that are still to be logged in to.
	rest []config.Target
}

// undrain ends the drains that a login names. Bad usage is an error, before anything is changed.
func undrain(ctx context.Context, host *attach.Host, args []string, f *loginFlags) (u undrained, _ error) {
	arguments, err := readLoginArguments(ctx, host, args)
	if err != nil {
		return u, err
	}
	var ports []string
	for _, argument := range arguments {
		ports = append(ports, argument.drained)
	}
	if f.via != "" {
		port, err := host.DrainNamed(ctx, f.via)
		if err != nil {
			return u, err
		}
		ports = append(ports, port)
	}
	ports = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(ports))), func(p string) bool { return p == "" })
	if len(ports) > 0 {
		var done attach.Undrained
		done, u.failures = host.Undrain(ctx, ports)
		u.ports, u.sessions = done.Ports, done.Sessions
	}
	for _, argument := range arguments {
		if argument.target != nil && !u.settles(ctx, host, argument, f) {
			u.rest = append(u.rest, *argument.target)
		}
	}
	return u, nil
}

// settles reports whether the end of the drains is all that an argument asks for. A login that followed would add
// LUNs and services that the paths did not have, or else would fail as they have.
func (u undrained) settles(ctx context.Context, host *attach.Host, argument loginArgument, f *loginFlags) bool {
	if len(u.sessions) == 0 {
		return len(u.failures) > 0 && (argument.drained != "" || f.via != "")
	}
	back, _ := host.Find(ctx, u.sessions, argument.text) // if it fails, the login says why
	return !f.shapesSessions() && (len(back) > 0 || argument.drained != "")
}

// succeeded reports whether the login has only ended drains, and no path has failed.
func (u undrained) succeeded() bool {
	failed := slices.ContainsFunc(u.failures, func(err error) bool { return errcode.SkipOf(err) == errcode.NotSkipped })
	return len(u.ports) > 0 && len(u.rest) == 0 && !failed
}

// with returns the sessions that have come back and those of the login that followed, each once.
func (u undrained) with(attached []backend.Attachment) []backend.Attachment {
	return slices.Concat(u.sessions, slices.DeleteFunc(slices.Clone(attached), func(a backend.Attachment) bool {
		return slices.ContainsFunc(u.sessions, func(back backend.Attachment) bool { return back.Name == a.Name })
	}))
}
