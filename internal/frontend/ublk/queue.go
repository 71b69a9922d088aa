package ublk

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/frontend/ublk/uring"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// queue carries requests from the kernel to the disk, and results back. The kernel ties it to one thread, and
// switching threads is slow. So that thread starts reads and writes itself, and runs the transport while it waits:
//
//	ring ─▶ dispatch ─▶ Start ─▶ the driver ─▶ commit ─▶ ring
//	           └──────────┴─▶ the tag's goroutine ─┘         whatever has to wait
type queue struct {
	worker
	serving context.Context //nolint:containedctx // a stop signal
	end     context.CancelCauseFunc
	descs   []ioDesc       // the kernel's memory
	slots   []*slot        // by tag, made when first used
	busy    sync.WaitGroup // slots with a request
	workers sync.WaitGroup

	mu     sync.Mutex
	ring   *uring.Ring
	driver *aio.Driver
	owed   []bool // by tag: the kernel waits for a result from its slot
	// answered says that a slot has ended a request.
	answered bool
	// released is nil until the queue is open. It is closed once the queue has let go of the device.
	released chan struct{}
}

func newQueue(cfg Config, depth int) *queue {
	cfg.Log = cfg.Log.Sample(&zerolog.BurstSampler{Burst: 10, Period: time.Minute}) // a dead disk fails everything
	q := &queue{worker: worker{Config: cfg}, slots: make([]*slot, depth), owed: make([]bool, depth)}
	q.serving, q.end = context.WithCancelCause(context.Background())
	return q
}

// open readies the queue for run, which must follow.
func (q *queue) open(id devID) error {
	if err := q.node.open(fmt.Sprint("/dev/ublkc", id)); err != nil {
		return err
	}
	depth := len(q.slots)
	page := os.Getpagesize()
	size := (depth*int(unsafe.Sizeof(ioDesc{})) + page - 1) &^ (page - 1)
	var err error
	q.node.mapped, err = unix.Mmap(q.node.fd, 0, size, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return errors.Join(fmt.Errorf("map the queue: %w", err), q.node.close())
	}
	q.descs = unsafe.Slice((*ioDesc)(unsafe.Pointer(&q.node.mapped[0])), depth)

	q.mu.Lock()
	defer q.mu.Unlock()
	q.ring, err = uring.New(depth)
	if err != nil {
		return errors.Join(err, q.node.close())
	}
	q.driver, err = aio.NewDriver(q.ring.FD())
	if err != nil {
		return errors.Join(err, q.ring.Close(), q.node.close())
	}
	q.released = make(chan struct{})
	for t := range tag(depth) {
		uring.Push(q.ring, q.node.fd, ioFetchReq, uint64(t), ioCmd{tag: t})
	}
	return nil
}

// run serves on a thread of that name until the queue ends. It closes the device before it waits for the disk.
//
// The queue's thread must have ended before the ring is closed. On that close, Linux 6.12 takes back the requests that
// it has delivered, but only once. It may then deliver more to a live thread, and those block the device for ever.
func (q *queue) run(name string) {
	var thread sync.WaitGroup
	thread.Go(func() {
		runOnOwnThread(func() {
			_ = sysfs.At("/proc/thread-self").Write("comm", name) // only for those who look at the threads
			q.end(q.loop())
		})
	})
	<-q.serving.Done()
	q.mu.Lock() // after which nobody pushes
	q.driver.Wake()
	q.mu.Unlock()
	thread.Wait()
	if err := errors.Join(q.driver.Close(), q.ring.Close(), q.node.close()); err != nil {
		q.Log.Warn().Err(err).Msg("cannot release a ublk device")
	}
	close(q.released)
	q.busy.Wait()
	for _, s := range q.slots {
		if s != nil {
			close(s.inbox)
		}
	}
	q.workers.Wait()
}

// awaitRelease returns when a queue that has ended has let go of the device. It does not wait for the disk.
func (q *queue) awaitRelease() {
	q.mu.Lock()
	released := q.released
	q.mu.Unlock()
	if released != nil {
		<-released
	}
}

// progress reports whether a request has ended, and whether one is running.
func (q *queue) progress() (answered, busy bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.answered, slices.Contains(q.owed, true)
}

// loop is the queue's thread. It submits results, dispatches requests and waits for more, until the queue ends.
func (q *queue) loop() error {
	for {
		// At least once: the kernel lets no successor recover a queue that was mapped and never fetched.
		if err := q.ring.Submit(); err != nil || q.serving.Err() != nil {
			return err
		}
		for c, ok := q.ring.Reap(); ok; c, ok = q.ring.Reap() {
			err := c.Err()
			if errors.Is(err, unix.ENODEV) {
				return errors.New("another program has stopped its device")
			}
			if err != nil {
				return fmt.Errorf("fetch a request: %w", err)
			}
			q.dispatch(tag(c.UserData))
		}
		if err := q.driver.Wait(); err != nil {
			return err
		}
	}
}

// dispatch passes a new request to its tag's slot. After fail, it fails the request at once.
func (q *queue) dispatch(t tag) {
	q.mu.Lock()
	owed := !q.failing.Load()
	q.owed[t] = owed
	if !owed {
		q.pushLocked(t, resultEIO)
	}
	q.mu.Unlock()
	if !owed {
		return
	}
	if q.slots[t] == nil {
		q.slots[t] = newSlot(q, t)
	}
	q.busy.Add(1)
	q.slots[t].begin(q.descs[t])
}

// commit ends a slot's request, unless fail has.
func (q *queue) commit(t tag, result int32) {
	defer q.busy.Done()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.answered = true
	if q.owed[t] {
		q.owed[t] = false
		q.pushLocked(t, result)
	}
}

// pushLocked queues a result for the kernel.
// It does nothing once the queue has ended, so that the kernel keeps the request for a successor.
func (q *queue) pushLocked(t tag, result int32) {
	if q.serving.Err() == nil {
		uring.Push(q.ring, q.node.fd, ioCommitAndFetchReq, uint64(t), ioCmd{tag: t, result: result})
		q.driver.Wake()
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
}
