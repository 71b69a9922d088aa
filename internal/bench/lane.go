package bench

import (
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/aio"
)

// run is what the lanes share.
type run struct {
	Work
	disk    Disk
	start   time.Time
	done    *tally
	started atomic.Int64
	over    atomic.Bool
	// starter is nil if each lane starts its own operations.
	starter *starter
}

// lane keeps one operation outstanding. As in the ublk frontend, one that succeeds
// needs no goroutine: its completion starts the next. The lane's goroutine makes the calls that block.
type lane struct {
	*run
	request  aio.Request
	began    time.Duration
	blocking func() error      // call, bound once
	calls    chan func() error // for its goroutine; closed when the lane has finished
}

// newLane gives each lane a queue of its own, so that the lanes use all channels.
func newLane(r *run, number int, buf []byte) *lane {
	l := &lane{run: r, calls: make(chan func() error, 1)}
	l.request = aio.Request{Data: buf, Write: r.Write, Queue: number, Done: l.completed}
	l.blocking = l.call
	return l
}

// work is the lane's goroutine. It returns when the run is over, or an operation fails.
func (l *lane) work() error {
	l.goOn(time.Since(l.start))
	for call := range l.calls {
		if err := call(); err != nil {
			return err
		}
		l.completed(nil)
	}
	return nil
}

// next starts an operation. now is the time since the start of the run.
func (l *lane) next(now time.Duration) {
	blocks := l.Size / int64(l.BlockSize)
	block := (l.started.Add(1) - 1) % blocks
	if l.Random {
		block = rand.Int64N(blocks)
	}
	l.request.Offset, l.began = block*int64(l.BlockSize), now
	started := l.disk.Start(&l.request)
	if !started {
		l.calls <- l.blocking
	}
}

// call does the current operation with a blocking call.
func (l *lane) call() (err error) {
	r := &l.request
	if r.Write {
		_, err = l.disk.WriteAt(r.Data, r.Offset)
	} else {
		_, err = l.disk.ReadAt(r.Data, r.Offset)
	}
	return err
}

// completed is the request's [aio.Request.Done]. It records the latency, and starts the next operation.
func (l *lane) completed(rest func() error) {
	if rest != nil {
		l.calls <- rest
		return
	}
	now := time.Since(l.start)
	l.done.add(now - l.began)
	if l.over.Load() {
		close(l.calls)
	} else {
		l.goOn(now)
	}
}

func (l *lane) goOn(now time.Duration) {
	if l.starter == nil {
		l.next(now)
	} else {
		l.starter.add(l)
	}
}
