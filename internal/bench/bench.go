// Package bench keeps a number of equal reads or writes outstanding on a disk, and counts them.
package bench

import (
	"context"
	cryptorand "crypto/rand"
	"io"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// Disk is what is measured.
type Disk interface {
	io.ReaderAt
	io.WriterAt
}

// Work describes a run over the first Size bytes of a disk, which must hold at least one block.
type Work struct {
	Size      int64
	BlockSize int
	Depth     int
	Random    bool
	Write     bool
	Duration  time.Duration
}

// Result is what a run did.
type Result struct {
	Operations int64
	// Elapsed runs until the last operation has completed.
	Elapsed time.Duration
}

// Run does the work until its duration is over, ctx ends or an operation fails.
// However short it is, it does Depth operations.
func Run(ctx context.Context, disk Disk, w Work) (Result, error) {
	buffers, move := make([]byte, w.Depth*w.BlockSize), disk.ReadAt
	if w.Write {
		move = disk.WriteAt
		_, _ = cryptorand.Read(buffers) // it never fails; zeroes would flatter a target that compresses
	}
	start := time.Now()
	ctx, cancel := context.WithTimeout(ctx, w.Duration)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	var started atomic.Int64
	blocks := w.Size / int64(w.BlockSize)
	for i := range w.Depth {
		buf := buffers[i*w.BlockSize:][:w.BlockSize]
		group.Go(func() error {
			for more := true; more; more = ctx.Err() == nil {
				block := (started.Add(1) - 1) % blocks
				if w.Random {
					block = rand.Int64N(blocks)
				}
				if _, err := move(buf, block*int64(w.BlockSize)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	err := group.Wait()
	return Result{started.Load(), time.Since(start)}, err
}
