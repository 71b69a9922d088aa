package simulation

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/testutil/volatile"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

var (
	errFailed    = errors.New("I/O has failed")
	errLateWrite = errors.New("a read's buffer has changed after the call")
)

// The layout of the disk. Nobody writes its first and last part.
const (
	workers = 4
	// sharedStart is where all workers write, in ranges that overlap.
	sharedStart = 4 << 10
	// alignedStart is where they write only whole blocks, and also with Do, which a read-modify-write does not exclude.
	alignedStart = 20 << 10
	// ownStart is where each has ownSize to itself.
	ownStart = 24 << 10
	ownSize  = 8 << 10
)

// worker is a program that makes one call at a time.
type worker struct {
	*host
	id     int
	random *rand.Rand
	// lent is the last buffer that was read into, and returned is what it held on return.
	lent, returned []byte
}

// run makes calls until ctx ends.
func (w *worker) run(ctx context.Context) {
	for {
		if s := w.suspects[w.id]; s.length > 0 && ctx.Err() == nil && !oneIn(w.random, 4) {
			w.writePlainly(s)
		}
		ctxtime.Sleep(ctx, upTo(w.random, pick(w.random, time.Millisecond, 300*time.Millisecond, time.Second)))
		if ctx.Err() != nil {
			return
		}
		w.step()
	}
}

func (w *worker) step() {
	if !bytes.Equal(w.lent, w.returned) {
		w.fail(errLateWrite)
	}
	s := w.chooseSpan()
	switch w.random.IntN(16) {
	case 0, 1, 2, 3:
		w.read(s)
	case 4, 5:
		w.flush()
	case 6:
		w.write("FUA write", s, true, func(data []byte) error {
			_, err := w.disk.WriteAtFUA(data, int64(s.offset))
			return err
		})
	case 7:
		w.zero(s)
	case 8, 9:
		w.passThrough(w.alignedSpan())
	case 10:
		w.discard(s)
	default:
		w.writePlainly(s)
	}
}

// chooseSpan keeps to a few blocks, so that a write that lands late finds a newer one.
func (w *worker) chooseSpan() span {
	s := span{
		offset: volatile.BlockSize * w.random.IntN(3),
		length: pick(w.random, 512, 512, 1024, 2*cellSize, 19*cellSize, 6<<10),
	}
	if s.length%volatile.BlockSize != 0 {
		s.offset += cellSize * w.random.IntN(volatile.BlockSize/cellSize)
	}
	switch w.random.IntN(8) {
	case 0, 1:
		return w.alignedSpan()
	case 2:
		return span{sharedStart + s.offset, 12 << 10} // too long for immediate data
	case 3, 4:
		s.offset += sharedStart
	default:
		s.offset += ownStart + w.id*ownSize
	}
	return s
}

func (w *worker) alignedSpan() span {
	return span{alignedStart + volatile.BlockSize*w.random.IntN(3), volatile.BlockSize * (1 + w.random.IntN(2))}
}

// call logs a call, and reports whether it has succeeded. A failure fails the schedule, unless it has a good reason.
func (w *worker) call(what string, f func() error) (succeeded bool) {
	w.log.detail("worker %d calls %s", w.id, what)
	unserved := w.unserved.Load()
	err := f()
	w.log.detail("worker %d ends %s: %v", w.id, what, err)
	w.counts.calls.Add(1)
	if err != nil && !w.excuses(err, unserved%2 == 1 || unserved != w.unserved.Load()) {
		w.fail(fmt.Errorf("%w: %s: %w", errFailed, what, err))
	}
	return err == nil
}

// errNoPromise ends a call that is right to leave the old data: a discard, or a pass-through command that has not run.
var errNoPromise = errors.New("it promises nothing")

// excuses reports whether a call may fail so. unserved says that it has met a time without an active port.
func (w *worker) excuses(err error, unserved bool) bool {
	refusal, _ := errors.AsType[*disk.CommandError](err)
	switch {
	case unserved && refusal != nil && scsi.SenseKey(refusal.SenseKey) == scsi.NotReady:
		return true
	case w.alive.Err() != nil, errors.Is(err, errNoPromise):
		return true
	case errors.Is(err, disk.ErrUnfenced) && !w.hasBarrier():
		w.counts.unfenced.Add(1)
		return true
	case w.Limit > 0 && reachedLimit(err):
		w.counts.timeouts.Add(1)
		return true
	case w.preempted.Load():
		return true
	}
	return w.stored.PowerLosses() > 0 && strings.Contains(err.Error(), "lost an earlier write")
}

// reachedLimit reports whether a call has failed because the host has waited long enough for a path.
func reachedLimit(err error) bool {
	text := err.Error()
	return errors.Is(err, channel.ErrTimeout) || strings.Contains(text, "no path for") ||
		strings.Contains(text, "no active path for")
}

// transfer takes the frontends' fast path half of the time.
func (w *worker) transfer(r aio.Request) (err error) {
	ended := make(chan func() error, 1)
	r.Done, r.Queue = func(rest func() error) { ended <- rest }, w.id
	if oneIn(w.random, 2) && w.disk.Start(&r) {
		if rest := <-ended; rest != nil {
			return rest()
		}
		return nil
	}
	if r.Write {
		_, err = w.disk.WriteAt(r.Data, r.Offset)
	} else {
		_, err = w.disk.ReadAt(r.Data, r.Offset)
	}
	return err
}

func scribble(data []byte) {
	for i := range data {
		data[i] = 0xee
	}
}

func (w *worker) read(s span) {
	data, check := make([]byte, s.length), w.model.beginRead(s)
	scribble(data)
	succeeded := w.call(fmt.Sprint("read of ", s), func() error {
		return w.transfer(aio.Request{Data: data, Offset: int64(s.offset)})
	})
	w.lent, w.returned = data, bytes.Clone(data)
	if succeeded {
		w.fail(check(data))
	}
}

func (w *worker) flush() {
	check := w.model.beginFlush()
	if w.call("flush", w.disk.Sync) {
		w.fail(check())
	}
}

func (w *worker) writePlainly(s span) {
	w.write("write", s, w.WriteThrough, func(data []byte) error {
		return w.transfer(aio.Request{Data: data, Offset: int64(s.offset), Write: true})
	})
}

// write gives new data to send. With durable set, a success promises that it is on the medium.
func (w *worker) write(what string, s span, durable bool, send func(data []byte) error) {
	begun := w.model.begin(s, false)
	data := begun.data()
	w.change(what, begun, durable, func() error { return send(data) })
	scribble(data) // which a target would store if it could still fetch it
}

func (w *worker) change(what string, begun *write, durable bool, f func() error) {
	start := time.Now()
	succeeded := w.call(fmt.Sprintf("%s %d of %v", what, begun.number, begun.span), f)
	if time.Since(start) > lifetime {
		w.counts.longWrites.Add(1)
	}
	w.suspects[w.id] = span{}
	if !succeeded || time.Since(start) > 100*time.Millisecond {
		w.suspects[w.id] = begun.span
	}
	if !succeeded {
		w.model.abandon(begun)
		return
	}
	w.fail(w.model.complete(begun, durable))
}

func (w *worker) zero(s span) {
	w.change("zeroes", w.model.begin(s, true), w.WriteThrough, func() error {
		return w.disk.WriteZeroes(int64(s.offset), int64(s.length), oneIn(w.random, 2))
	})
}

func (w *worker) discard(s span) {
	w.change("discard", w.model.begin(s, true), false, func() error {
		return cmp.Or(w.disk.Discard(int64(s.offset), int64(s.length)), errNoPromise)
	})
}

// passThrough writes with Do. That can return while the write is in doubt, so only the fence holds the next one back.
func (w *worker) passThrough(s span) {
	cdb := scsi.Write(scsi.Extent{
		LBA: scsi.LBA(s.offset / volatile.BlockSize), Blocks: uint32(s.length / volatile.BlockSize),
	}, false)
	ctx, cancel := context.WithTimeout(w.alive, pick(w.random, 200*time.Millisecond, time.Hour))
	defer cancel()
	w.write("pass-through write", s, false, func(data []byte) error {
		result, err := w.disk.Do(ctx, disk.Command{CDB: cdb[:10], Out: data})
		switch {
		case errors.Is(err, disk.ErrUnknownOutcome):
			w.counts.unknownOutcomes.Add(1)
			return errors.Join(errNoPromise, err)
		case err != nil && ctx.Err() != nil, err == nil && scsi.Status(result.Status) != scsi.Good:
			return errors.Join(errNoPromise, err)
		}
		return err
	})
}
