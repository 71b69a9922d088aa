package ublk

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"time"
	"unsafe"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/ublk/uring"
)

// queue carries requests from the kernel to the disk, and results back:
//
//	ring ─▶ dispatch ─▶ the tag's goroutine ─▶ commit ─▶ submit ─▶ ring
//
// The kernel ties a queue to one thread, and a switch to a locked goroutine is dear.
// So only submit is locked, and it runs once for a batch of results.
type queue struct {
	worker
	serving context.Context //nolint:containedctx // a stop signal
	end     context.CancelCauseFunc
	descs   []ioDesc // the kernel's memory
	inboxes []chan ioDesc
	workers sync.WaitGroup
	wake    chan struct{} // for submit; capacity 1

	mu       sync.Mutex
	ring     *uring.Ring
	owed     []bool // by tag: a goroutine has the request
	inFlight int
	batching bool // submit will be woken for what is in the ring
}

func newQueue(cfg Config, depth int) *queue {
	cfg.Log = cfg.Log.Sample(&zerolog.BurstSampler{Burst: 10, Period: time.Minute}) // a dead disk fails everything
	q := &queue{worker: worker{Config: cfg}, inboxes: make([]chan ioDesc, depth), owed: make([]bool, depth), wake: make(chan struct{}, 1)}
	q.serving, q.end = context.WithCancelCause(context.Background())
	return q
}

// open readies the queue for run, which must follow.
func (q *queue) open(id devID) error {
	if err := q.node.open(fmt.Sprint("/dev/ublkc", id)); err != nil {
		return err
	}
	depth, page := len(q.inboxes), os.Getpagesize()
	var err error
	if q.node.mapped, err = unix.Mmap(q.node.fd, 0, (depth*int(unsafe.Sizeof(ioDesc{}))+page-1)&-page, unix.PROT_READ, unix.MAP_SHARED); err != nil {
		return errors.Join(fmt.Errorf("map the queue: %w", err), q.node.close())
	}
	q.descs = unsafe.Slice((*ioDesc)(unsafe.Pointer(&q.node.mapped[0])), depth)
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ring, err = uring.New(depth); err != nil {
		return errors.Join(err, q.node.close())
	}
	for t := range tag(depth) {
		uring.Push(q.ring, q.node.fd, ioFetchReq, uint64(t), ioCmd{tag: t})
	}
	q.wakeSubmit()
	return nil
}

// run serves until the queue ends. It lets go of the device before it waits for the disk.
func (q *queue) run() {
	var thread sync.WaitGroup
	thread.Go(q.submit)
	q.end(q.ring.Receive(q.serving, q.dispatch))
	q.wakeSubmit()
	thread.Wait()
	q.mu.Lock()
	err := errors.Join(q.ring.Close(), q.node.close())
	q.mu.Unlock()
	if err != nil {
		q.Log.Warn().Err(err).Msg("cannot let go of a ublk device")
	}
	for _, inbox := range q.inboxes {
		if inbox != nil {
			close(inbox)
		}
	}
	q.workers.Wait()
}

func (q *queue) submit() {
	runtime.LockOSThread() // for good: the kernel takes the thread's end for that of the server
	// At least once: the kernel lets no successor recover a queue that was mapped and never fetched.
	for more := true; more; more = q.serving.Err() == nil {
		<-q.wake
		q.mu.Lock()
		q.batching = false
		q.mu.Unlock()
		if err := q.ring.Submit(); err != nil {
			q.end(err)
		}
	}
}

func (q *queue) wakeSubmit() {
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

func (q *queue) dispatch(c uring.Completion) (more bool) {
	if err := c.Err(); errors.Is(err, unix.ENODEV) {
		q.end(errors.New("another program has stopped its device"))
		return false
	} else if err != nil {
		q.end(fmt.Errorf("fetch a request: %w", err))
		return false
	}
	t := tag(c.UserData)
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.failing.Load() {
		q.pushLocked(t, resultEIO)
		q.wakeSubmit()
		return true
	}
	if q.inboxes[t] == nil {
		q.inboxes[t] = q.startWorker(t)
	}
	q.owed[t] = true
	q.inFlight++
	q.inboxes[t] <- q.descs[t] // there is room, as the tag's last request has been committed
	return true
}

func (q *queue) startWorker(t tag) chan ioDesc {
	inbox := make(chan ioDesc, 1)
	q.workers.Go(func() {
		for desc := range inbox {
			q.commit(t, q.answer(q.serving, t, desc))
		}
	})
	return inbox
}

// commit ends a request, unless fail has. The first of a batch lets the others that are ready join it.
func (q *queue) commit(t tag, result int32) {
	q.mu.Lock()
	if !q.owed[t] {
		q.mu.Unlock()
		return
	}
	q.owed[t] = false
	q.inFlight--
	q.pushLocked(t, result)
	first, alone := !q.batching, q.inFlight == 0
	q.batching = true
	q.mu.Unlock()
	if first {
		if !alone {
			runtime.Gosched()
		}
		q.wakeSubmit()
	}
}

// pushLocked does nothing once the queue has ended, so that the kernel keeps the request for a successor.
func (q *queue) pushLocked(t tag, result int32) {
	if q.serving.Err() == nil {
		uring.Push(q.ring, q.node.fd, ioCommitAndFetchReq, uint64(t), ioCmd{tag: t, result: result})
	}
}

// fail ends every request from now on, and those in flight, without waiting for the disk.
func (q *queue) fail() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.failing.Store(true)
	for t, owed := range q.owed {
		if owed {
			q.pushLocked(tag(t), resultEIO)
		}
	}
	clear(q.owed)
	q.wakeSubmit()
}
