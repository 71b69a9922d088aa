package main

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
)

// drainResult has the sessions that were on the port: the kernel's as they were, and the daemon's as they are.
type drainResult struct {
	sessionsResult
	// Drained is the port, unless the drain was refused.
	Drained []string `json:"drained"`
}

func (r drainResult) writeText(w io.Writer) {
	for _, s := range r.Sessions {
		switch {
		case s.Frontend == backend.Kernel:
			fmt.Fprintf(w, "Logged out of %s, path %s on %s.\n", s.target(), s.Path, s.Port)
		case s.State == backend.Running:
			fmt.Fprintf(w, "%s runs on %s from %s.\n", s.Path, s.Address, s.Port)
		default:
			fmt.Fprintf(w, "%s has no path, and its I/O waits.\n", s.Path)
		}
	}
	for _, port := range r.Drained {
		fmt.Fprintf(w, "%s is drained until `srpinit login %[1]s` or a reboot.\n", port)
	}
}

func (a *app) drain(ctx context.Context, port string, force bool) error {
	a.cfg.Via = "" // the paths on every local port count
	return a.withHost(ctx, func(ctx context.Context, host *attach.Host) error {
		done, failures := host.Drain(ctx, port, force)
		a.report(failures...)
		result := drainResult{describeSessions(slices.Concat(done.Ended, done.Moved), failures), []string{}}
		if done.Port != "" {
			result.Drained = append(result.Drained, done.Port)
		}
		return a.conclude(result, len(failures) == 0, failures)
	})
}

func drainedPorts(host *attach.Host) (ports []string) {
	for _, d := range host.Drains.List() {
		ports = append(ports, d.Port)
	}
	return ports
}
