package main

import (
	"context"
	"errors"
	"syscall"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/metrics"
)

func (r *reconciler) serveMetrics(ctx context.Context, address string) (stop func(), err error) {
	bound, stop, err := metrics.Serve(ctx, address, func() metrics.State {
		r.mu.Lock()
		m, state := r.current, metrics.State{Steps: r.steps, ConfigOK: r.configOK}
		r.mu.Unlock()
		if host, err := m.NewHost(m.Console); err == nil {
			defer host.Close()
			ctx, cancel := errcode.WithTimeout(ctx, m.Config.Timeout)
			defer cancel()
			state.Sessions, err = host.Attached(ctx)
			state.Readable = err == nil
		}
		return state
	})
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, errcode.Wrap(errcode.InUse, err, "Choose another address for metrics.")
	} else if err == nil {
		r.log.Info().Stringer("address", bound).Msg("serving metrics")
	}
	return stop, err
}
