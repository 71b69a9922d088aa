package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/bench"
	"github.com/srpinit/srpinit/internal/inprocess"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/bytesize"
)

// Our choices: they bound the buffers that a slip of the finger can allocate.
const (
	maxBenchDepth  = 4096
	maxBenchBlock  = 32 << 20
	maxBenchMemory = 1 << 30
)

type benchResult struct {
	LUN            uint64      `json:"lun"`
	Write          bool        `json:"write"`
	Random         bool        `json:"random"`
	BlockSize      int         `json:"block_size"`
	Depth          int         `json:"depth"`
	Seconds        float64     `json:"seconds"`
	Operations     int64       `json:"operations"`
	IOPS           float64     `json:"iops"`
	BytesPerSecond float64     `json:"bytes_per_second"`
	Latency        latencyJSON `json:"latency_seconds"`
}

type latencyJSON struct {
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p99_9"`
	Max  float64 `json:"max"`
}

func (r benchResult) writeText(w io.Writer) {
	order, direction := "sequential", "reads"
	if r.Random {
		order = "random"
	}
	if r.Write {
		direction = "writes"
	}
	fmt.Fprintf(w, "LUN %d: %d %s %s of %s at depth %d in %.2f s\n%.0f IOPS, %.1f MiB/s\n",
		r.LUN, r.Operations, order, direction, bytesize.Format(int64(r.BlockSize)), r.Depth, r.Seconds,
		r.IOPS, r.BytesPerSecond/(1<<20))
	l := r.Latency
	fmt.Fprintf(w, "Latency in ms: 50%% %.3f, 90%% %.3f, 99%% %.3f, 99.9%% %.3f, most %.3f\n", l.P50*1e3, l.P90*1e3,
		l.P99*1e3, l.P999*1e3, l.Max*1e3)
}

func (a *app) benchCommand() *cobra.Command {
	options, work := resolve.Options{Single: true}, bench.Work{BlockSize: 4096}
	cmd := &cobra.Command{
		Use:   "bench TARGET",
		Short: "Measure a LUN's speed",
		Long: `Measure how fast a LUN reads or writes.

Bench logs in to TARGET and reads from its first LUN, or from the one that --lun names.
It writes only with --write, which destroys the LUN's data.`,
		Example: "  srpinit bench 192.0.2.2:5555 --block-size 4k --depth 32 --random",
		Args:    cobra.MatchAll(needs("a TARGET, such as 192.0.2.2:5555"), cobra.MaximumNArgs(1)),
		RunE:    func(cmd *cobra.Command, args []string) error { return a.bench(cmd.Context(), args, options, work) },
	}
	flags := cmd.Flags()
	a.addLoginFlags(flags, &options)
	flags.DurationVar(&work.Duration, "duration", 5*time.Second, "how long to run")
	parsedFlag(flags, &work.BlockSize, sizeUpTo(maxBenchBlock), "block-size", "`SIZE` of each operation (default 4k)")
	flags.IntVar(&work.Depth, "depth", 32, "number of operations in flight at once")
	flags.BoolVar(&work.Random, "random", false, "use random offsets")
	flags.BoolVar(&work.Write, "write", false, "write instead of reading, which DESTROYS the LUN's data")
	return cmd
}

func (a *app) bench(ctx context.Context, args []string, options resolve.Options, work bench.Work) error {
	targets, err := resolve.ParseTargets(args)
	switch {
	case err != nil:
		return err
	case work.Duration <= 0:
		return badInput(errors.New("--duration must be positive"), "")
	case work.Depth < 1 || work.Depth > maxBenchDepth:
		return badInput(fmt.Errorf("--depth must be from 1 to %d", maxBenchDepth), "")
	case int64(work.Depth)*int64(work.BlockSize) > maxBenchMemory:
		return badInput(fmt.Errorf("--depth times --block-size must not exceed %s", bytesize.Format(maxBenchMemory)), "")
	case len(options.LUNs) > 1:
		return badInput(errors.New("bench measures one LUN"), "")
	}
	use := func(sessions []*user.Session, failures []error) error {
		if len(failures) > 0 { // the first LUN may be among them, and --write must not fall on the next
			return reported{failures[0]}
		}
		return a.measure(ctx, sessions[0], work)
	}
	return a.withSessions(ctx, targets, inprocess.Options{Resolve: options}, use)
}

func (a *app) measure(ctx context.Context, s *user.Session, work bench.Work) error {
	disk := s.Disks[0]
	info := disk.Info()
	work.Size = info.Size
	if work.BlockSize%info.BlockSize != 0 || int64(work.BlockSize) > info.Size {
		return badInput(fmt.Errorf("--block-size must be a multiple of LUN %d's blocks of %d bytes, and at most its %d bytes",
			info.Number, info.BlockSize, info.Size), "")
	}
	if work.Depth > disk.Depth() {
		a.log.Warn().Int("asked", work.Depth).Int("granted", disk.Depth()).Msg("the session's queue is shorter than --depth")
	}
	if !a.json {
		work.Progress = func(elapsed time.Duration, iops float64) {
			a.log.Info().Msgf("%.0f of %g s: %.0f IOPS, %.1f MiB/s", elapsed.Seconds(), work.Duration.Seconds(), iops,
				iops*float64(work.BlockSize)/(1<<20))
		}
	}
	done, err := bench.Run(ctx, disk, work, work.Memory())
	if err != nil {
		return err
	}
	iops, within := done.IOPS(), func(percent float64) float64 { return done.Latency(percent).Seconds() }
	return a.print(benchResult{
		LUN: info.Number, Write: work.Write, Random: work.Random, BlockSize: work.BlockSize, Depth: work.Depth,
		Seconds: done.Elapsed.Seconds(), Operations: done.Operations, IOPS: iops,
		BytesPerSecond: iops * float64(work.BlockSize),
		Latency:        latencyJSON{within(50), within(90), within(99), within(99.9), within(100)},
	})
}
