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
}

// lane keeps one operation outstanding. As in the ublk frontend, one that succeeds
// needs no goroutine: its completion starts the next. The lane's own does what has to wait.
type lane struct {
	*run
	request  aio.Request
	began    time.Duration
	blocking func() error      // call, bound once
	chores   chan func() error // closed when the lane has finished
}

func newLane(r *run, buf []byte) *lane {
	l := &lane{run: r, chores: make(chan func() error, 1)}
	l.request, l.blocking = aio.Request{Data: buf, Write: r.Write, Done: l.completed}, l.call
	return l
}

func (l *lane) work() error {
	l.next(time.Since(l.start))
	for chore := range l.chores {
		if err := chore(); err != nil {
			return err
		}
		l.completed(nil)
	}
	return nil
}

func (l *lane) next(now time.Duration) {
	blocks := l.Size / int64(l.BlockSize)
	block := (l.started.Add(1) - 1) % blocks
	if l.Random {
		block = rand.Int64N(blocks)
	}
	l.request.Offset, l.began = block*int64(l.BlockSize), now
	if !l.disk.Start(&l.request) {
		l.chores <- l.blocking
	}
}

func (l *lane) call() (err error) {
	if r := &l.request; r.Write {
		_, err = l.disk.WriteAt(r.Data, r.Offset)
	} else {
		_, err = l.disk.ReadAt(r.Data, r.Offset)
	}
	return err
}

func (l *lane) completed(rest func() error) {
	if rest != nil {
		l.chores <- rest
		return
	}
	now := time.Since(l.start)
	if l.done.add(now - l.began); l.over.Load() {
		close(l.chores)
	} else {
		l.next(now)
	}
}
