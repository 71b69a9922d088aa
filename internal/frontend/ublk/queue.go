package ublk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/frontend/ublk/uring"
)

// queue carries requests from the kernel to the disk, and results back. The kernel ties it to one thread, and
// switching threads is slow. So that thread starts reads and writes itself, and runs the transport while it waits:
//
//	ring ─▶ dispatch ─▶ Start ─▶ the driver ─▶ commit ─▶ ring
//	           └──────────┴─▶ the tag's goroutine ─┘         whatever has to wait
type queue struct {
	worker
	serving context.Context //nolint:containedctx // a stop signal
	// siblings is how many queues the device has.
	siblings int
	descs    []ioDesc       // the kernel's memory
	slots    []*slot        // by tag, made when first used
	busy     sync.WaitGroup // slots with a request
	running  atomic.Int32   // their number
	workers  sync.WaitGroup

	mu     sync.Mutex
	ring   *uring.Ring
	driver *aio.Driver
	owed   []bool // by tag: the kernel waits for a result from its slot
	// answered says that a slot has ended a request.
	answered bool
}

// channelOf returns a number that, modulo the disk's channels, chooses that of a tag.
// With a queue for each channel, that is the queue's own. Fewer queues spread their tags over all.
func (q *queue) channelOf(t tag) int { return int(q.id) + q.siblings*int(t) }

// open readies the queue for loop. close must follow, even after an error.
func (q *queue) open() (err error) {
	depth := len(q.slots)
	q.descs, err = q.node.mapDescs(q.id, depth)
	if err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ring, err = uring.New(depth)
	if err != nil {
		return err
	}
	q.driver, err = aio.NewDriver(q.ring.FD())
	if err != nil {
		return err
	}
	for t := range tag(depth) {
		uring.Push(q.ring, q.node.fd, ioFetchReq, uint64(t), ioCmd{queue: q.id, tag: t})
	}
	return nil
}

// interrupt makes loop return, once serving has ended.
func (q *queue) interrupt() {
	q.mu.Lock() // after which nobody pushes
	defer q.mu.Unlock()
	q.driver.Wake()
}

func (q *queue) close() (err error) {
	if q.driver != nil {
		err = q.driver.Close()
	}
	if q.ring != nil {
		err = errors.Join(err, q.ring.Close())
	}
	return err
}

// drain waits for the disk to end the requests of a closed queue, and then for the slots' goroutines.
func (q *queue) drain() {
	q.busy.Wait()
	for _, s := range q.slots {
		if s != nil {
			close(s.inbox)
		}
	}
	q.workers.Wait()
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
		q.driver.Expect(q.running.Load() > 0)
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
	q.running.Add(1)
	q.slots[t].begin(q.descs[t])
}

// commit ends a slot's request, unless fail has.
func (q *queue) commit(t tag, result int32) {
	defer q.busy.Done()
	q.running.Add(-1)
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
		uring.Push(q.ring, q.node.fd, ioCommitAndFetchReq, uint64(t), ioCmd{queue: q.id, tag: t, result: result})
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
