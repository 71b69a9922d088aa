// Package bench keeps a number of equal reads or writes outstanding on a disk, and counts and times them.
package bench

import (
	"cmp"
	"context"
	cryptorand "crypto/rand"
	"io"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/internal/aio"
)

// Disk is what is measured.
type Disk interface {
	io.ReaderAt
	io.WriterAt
	aio.Starter
}

// Work describes a run over the first Size bytes of a disk, which must hold at least one block.
type Work struct {
	Size      int64
	BlockSize int
	Depth     int
	Random    bool
	Write     bool
	Duration  time.Duration
	// Progress, if set, is told each second's operations.
	Progress func(elapsed time.Duration, iops float64)
}

// Result is what a run did.
type Result struct {
	Operations int64
	// Elapsed runs until the last operation has completed.
	Elapsed time.Duration

	latencies *hdrhistogram.Histogram
}

// IOPS returns the operations a second.
func (r Result) IOPS() float64 { return float64(r.Operations) / r.Elapsed.Seconds() }

// Latency returns the time that a percentage of the operations kept within, to three digits.
func (r Result) Latency(percent float64) time.Duration {
	return time.Duration(r.latencies.ValueAtQuantile(percent))
}

// longest is where the histogram ends. Anything slower counts as that.
const longest = 24 * time.Hour

// tally is the latencies of the completed operations.
type tally struct {
	sync.Mutex
	*hdrhistogram.Histogram
}

func (t *tally) add(latency time.Duration) {
	t.Lock()
	defer t.Unlock()
	_ = t.RecordValue(int64(min(latency, longest))) // it is in range
}

// reportProgress calls progress with each second's rate, until ctx ends.
func (t *tally) reportProgress(ctx context.Context, start time.Time, progress func(time.Duration, float64)) {
	seconds := time.NewTicker(time.Second)
	defer seconds.Stop()
	before, last := int64(0), start
	for {
		select {
		case <-ctx.Done():
			return
		case <-seconds.C:
		}
		t.Lock()
		now := time.Now()
		done := t.TotalCount()
		t.Unlock()
		progress(now.Sub(start), float64(done-before)/now.Sub(last).Seconds())
		before, last = done, now
	}
}

// Memory returns buffers for the work. It touches them, so that their page faults are not timed.
func (w Work) Memory() []byte {
	buffers := make([]byte, w.Depth*w.BlockSize)
	if w.Write {
		_, _ = cryptorand.Read(buffers) // it never fails; a target may compress zeroes
	} else {
		clear(buffers)
	}
	return buffers
}

// Run does the work in its Memory, until its duration is over, ctx ends or an operation fails.
// However short it is, it does Depth operations.
func Run(ctx context.Context, disk Disk, w Work, buffers []byte) (Result, error) {
	return w.run(ctx, disk, buffers, runtime.NumCPU() == 1)
}

// run starts all operations from one [starter] if oneThread is set.
func (w Work) run(ctx context.Context, disk Disk, buffers []byte, oneThread bool) (Result, error) {
	done := tally{Histogram: hdrhistogram.New(1, int64(longest), 3)}
	start := time.Now()
	ctx, cancel := context.WithTimeout(ctx, w.Duration)
	group, ctx := errgroup.WithContext(ctx)
	var reporter sync.WaitGroup
	defer reporter.Wait()
	defer cancel()
	if w.Progress != nil {
		reporter.Go(func() { done.reportProgress(ctx, start, w.Progress) })
	}
	r := &run{Work: w, disk: disk, start: start, done: &done}
	if oneThread {
		var err error
		r.starter, err = newStarter(w.Depth)
		if err != nil {
			return Result{}, err
		}
	}
	stop := context.AfterFunc(ctx, func() { r.over.Store(true) })
	defer stop()
	for i, buf := range slices.Collect(slices.Chunk(buffers, w.BlockSize)) {
		group.Go(newLane(r, i, buf).work)
	}
	err := group.Wait()
	result := Result{r.started.Load(), time.Since(start), done.Histogram}
	if r.starter != nil {
		err = cmp.Or(err, r.starter.close())
	}
	return result, err
}
