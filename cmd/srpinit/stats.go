package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/stats"
	"github.com/srpinit/srpinit/internal/up"
)

// minInterval is our choice. The kernel sums latencies in whole milliseconds, so a shorter one would show noise.
const minInterval = 100 * time.Millisecond

type statsFlags struct {
	watch    bool
	interval time.Duration
	count    int
}

func (a *app) statsCommand() *cobra.Command {
	var f statsFlags
	cmd := &cobra.Command{
		Use:   "stats [WHAT...]",
		Short: "Show IOPS, throughput, latency and errors for each disk and path",
		Long: `Measure the I/O of each disk, and of each of its paths.

R/S and W/S are reads and writes a second, RMIB/S and WMIB/S their MiB a second, and R-MS and W-MS their mean
latency in milliseconds. Those are for one interval. ERRORS and RECONN count all failed commands and reconnects.

WHAT is as for status. Stats only reads counters, and sends nothing to a target.`,
		Example: "  srpinit stats\n  srpinit stats /dev/mapper/mpatha --watch\n" +
			"  srpinit stats --interval 10s --count 6 --json",
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case f.interval < minInterval:
				return badInput(fmt.Errorf("--interval must be at least %v", minInterval), "")
			case f.count < 1 && cmd.Flags().Changed("count"):
				return badInput(errors.New("--count must be at least 1"), "To go on until interrupted, use --watch alone.")
			}
			s := &sampler{app: a, reconciler: a.reconcilerFor(a.cfg, false), whats: args}
			return s.run(cmd.Context(), f)
		},
	}
	flags := cmd.Flags()
	addPortFlags(flags)
	flags.BoolVarP(&f.watch, "watch", "w", false, "print the figures of each interval, until interrupted")
	f.interval = time.Second
	parsedFlag(flags, &f.interval, parseInterval, "interval", "measure for this `DURATION` (default 1s)")
	flags.IntVar(&f.count, "count", 0, "watch for `N` intervals, and then stop")
	return cmd
}

// parseInterval also takes plain seconds, as iostat does.
func parseInterval(s string) (time.Duration, error) {
	s = strings.ToLower(strings.TrimSpace(s))
	if strings.Trim(s, "0123456789.") == "" {
		s += "s"
	}
	interval, err := time.ParseDuration(s)
	if err != nil {
		return 0, errors.New("not a duration, such as 5s or 500ms")
	}
	return interval, nil
}

// sampler reads the counters of what the arguments name.
type sampler struct {
	*app
	reconciler *up.Reconciler
	whats      []string
	chosen     stats.Chosen
	meter      stats.Meter
}

func (s *sampler) run(ctx context.Context, f statsFlags) error {
	watch := f.watch || f.count > 0
	ticker := time.NewTicker(f.interval)
	defer ticker.Stop()
	r, err := s.read(ctx)
	switch {
	case watch && ctx.Err() != nil:
		return nil
	case err != nil:
		return err
	case len(r.unmatched) > 0:
		r.Disks = nil
	case watch:
		return s.watch(ctx, ticker.C, f.count)
	case len(r.Disks) > 0:
		r, err = s.next(ctx, ticker.C)
		if err != nil {
			return err
		}
	}
	failures := r.failures()
	s.report(failures...)
	return s.conclude(describeSample(r.Sample, failures), len(failures) == 0, failures)
}

// watch prints count samples, or any number if that is zero. It also ends when it is interrupted, or nobody reads.
func (s *sampler) watch(ctx context.Context, ticks <-chan time.Time, count int) error {
	var wasUnreadable bool
	for n := 0; n < count || count == 0; n++ {
		r, err := s.next(ctx, ticks)
		if ctx.Err() != nil {
			return nil //nolint:nilerr // that is how a watch ends
		} else if err != nil {
			return err
		}
		r.unmatched = nil // what was named may come back
		if !wasUnreadable {
			s.report(r.failures()...)
		}
		wasUnreadable = r.unreadable != nil
		err = s.printWatched(describeSample(r.Sample, r.failures()))
		if errors.Is(err, syscall.EPIPE) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (s *sampler) printWatched(r statsResult) error {
	if s.json {
		return s.encoder().Encode(r)
	}
	var text strings.Builder
	fmt.Fprintln(&text, r.Time.Format(time.DateTime))
	r.writeText(&text)
	_, err := fmt.Fprintln(s.stdout, text.String())
	return err
}

// reading is a sample, and what it lacks.
type reading struct {
	stats.Sample
	unreadable error
	// unmatched has a failure for each argument that names nothing.
	unmatched []error
}

func (r reading) failures() []error {
	if r.unreadable == nil {
		return r.unmatched
	}
	return append([]error{r.unreadable}, r.unmatched...)
}

func (s *sampler) next(ctx context.Context, ticks <-chan time.Time) (reading, error) {
	select {
	case <-ticks:
	case <-ctx.Done():
		return reading{}, errors.New("interrupted")
	}
	return s.read(ctx)
}

// read has the whole timeout each time.
func (s *sampler) read(ctx context.Context) (r reading, err error) {
	ctx, cancel := errcode.WithTimeout(ctx, s.cfg.Timeout)
	defer cancel()
	report, sessions := s.reconciler.Unchecked(ctx)
	now := time.Now()
	disks := report.Disks
	if len(s.whats) > 0 {
		err = s.withHost(ctx, func(ctx context.Context, host *attach.Host) error {
			named, unmatched, err := s.narrow(ctx, host, report, sessions, s.whats)
			s.chosen.Add(named.Disks)
			r.unmatched = unmatched
			return err
		})
		disks = s.chosen.Among(disks)
	}
	r.Sample, r.unreadable = s.meter.Sample(disks, now), report.Unreadable
	return r, err
}
