package main

import (
	"context"
	"errors"
	"syscall"

	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/metrics"
	"github.com/srpinit/srpinit/internal/up"
)

func (r *reconciler) serveMetrics(ctx context.Context, address string) (stop func(), err error) {
	var last *up.Reconciler
	bound, stop, err := metrics.Serve(ctx, address, func(ctx context.Context) metrics.State {
		r.mu.Lock()
		m, state := r.current, metrics.State{Steps: r.steps, ConfigOK: r.configOK, Version: version()}
		r.mu.Unlock()
		state.Reloaded = m != last
		last = m
		ctx, cancel := errcode.WithTimeout(ctx, m.Config.Timeout)
		defer cancel()
		state.Report, state.Sessions = m.Health(client.WithRecentProbes(ctx))
		if !state.ConfigOK {
			state.Report = state.Report.WithBrokenConfig(errors.New("the daemon's log says why"))
		}
		state.Readable = state.Report.Unreadable == nil
		state.LoggedOut = up.SuppressedIn(m.RunDir).Keys()
		return state
	})
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, errcode.Wrap(errcode.InUse, err, "Choose another address for metrics.")
	} else if err == nil {
		r.log.Info().Stringer("address", bound).Msg("serving metrics")
	}
	return stop, err
}
