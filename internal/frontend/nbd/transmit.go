package nbd

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/support/bufpool"
)

// client is one connection after its handshake. Switching threads is slow. So one goroutine reads the requests,
// starts the reads and writes, runs the transport and sends the replies:
//
//	stream ─▶ receive ─▶ Start ─▶ the driver ─▶ outbox ─▶ stream
//	             └─────────┴─▶ its goroutine ────┘           whatever has to wait
//
// Other clients' requests may depend on that transport, so the goroutine waits for nothing except in step.
type client struct {
	server  *server
	export  *Export
	stream  stream
	buffers bufferSource
	serving context.Context //nolint:containedctx // a stop signal
	// grace is how long a reply may take to leave once serving has ended. With none, no reply leaves.
	grace time.Duration

	replies outbox
	running sync.WaitGroup

	// Only the client's goroutine uses the rest.
	driver  *aio.Driver
	in      *bufio.Reader
	made    int         // requests
	spare   []*request  // those of them that are not in use
	overdue *time.Timer // hangs up when the first reply's grace is over
	failure error       // the stream's first, for which we have hung up
}

// transmit serves requests concurrently, and returns when those that it has read are answered. It closes the stream.
func (c *client) transmit() (err error) {
	defer c.stream.Close()
	offered := c.export.clients.add(c.stream)
	if !offered {
		return net.ErrClosed
	}
	defer c.export.clients.remove(c.stream)
	c.server.clients.Add(1)
	defer c.server.clients.Add(-1)
	c.driver, err = c.stream.Drive()
	if err != nil {
		return err
	}
	stop := context.AfterFunc(c.serving, c.stream.Wake)
	defer stop()
	c.in = bufio.NewReaderSize(c, readBuffer)
	for err == nil {
		err = c.receive()
	}
	for len(c.spare) < c.made {
		c.step(0)
	}
	for _, r := range c.spare {
		r.close()
	}
	c.running.Wait()
	if errors.Is(err, errDisconnect) {
		return nil
	}
	if errors.Is(err, net.ErrClosed) { // which is all that a read says after that
		return cmp.Or(c.failure, err)
	}
	return err
}

// step sends the commands that have been started, waits for an event, and sends the replies that are ready.
func (c *client) step(want interest) {
	if !c.replies.empty() {
		want |= writable
	}
	if err := c.stream.Wait(want); err != nil {
		c.failure = cmp.Or(c.failure, err)
		c.stream.HangUp() // after which no step wants anything of the stream
	}
	c.replies.collect()
	stopping := c.serving.Err() != nil // after collect, so that it is true for any failure that the stop has caused
	if stopping && c.grace == 0 {
		c.stream.HangUp()
	}
	sendErr := c.replies.send(c.stream, c.retire)
	c.failure = cmp.Or(c.failure, sendErr)
	if stopping && !c.replies.empty() && c.overdue == nil {
		c.overdue = time.AfterFunc(c.grace, c.stream.HangUp)
	}
}

// Read waits for the client's next bytes. It takes a step first, so that no flood of requests holds the replies up.
func (c *client) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil {
		if c.serving.Err() == nil { // an earlier step may have taken the stop's one wake-up
			c.step(readable)
		}
		if err := c.serving.Err(); err != nil {
			return 0, err
		}
		n, err = c.stream.Read(p)
	}
	return n, err
}

// receive reads one request, and begins it.
func (c *client) receive() error {
	header, err := c.in.Peek(requestLen)
	if err != nil {
		return err
	}
	r := c.take()
	err = r.parse(header)
	_, _ = c.in.Discard(requestLen) // they are in the buffer
	if err == nil {
		err = c.accept(r)
	}
	if err != nil {
		c.recycle(r)
		return err
	}
	r.begin()
	return nil
}

// accept gets a buffer for r. For a change, it also reads the data, and queues r in the export's order.
func (c *client) accept(r *request) (err error) {
	r.data, err = c.borrow(r.bufferSize())
	if err != nil || !r.changes() {
		return err
	}
	if _, err := io.ReadFull(c.in, r.data.B); err != nil {
		return err
	}
	r.turn = c.export.order.join(r.offset, r.length)
	// What a dead client has left in the socket may be older than its successor's writes.
	if c.stream.HungUp() {
		c.export.order.leave(r.turn)
		return io.EOF
	}
	return nil
}

// borrow waits for a buffer. Another goroutine does the waiting, since it is the replies that give buffers back.
func (c *client) borrow(size int) (*bufpool.Buffer, error) {
	if err := c.serving.Err(); err != nil {
		return nil, err
	}
	if buffer := c.buffers.TryGet(size); buffer != nil {
		return buffer, nil
	}
	var (
		buffer *bufpool.Buffer
		err    error
		over   atomic.Bool
	)
	c.running.Go(func() {
		buffer, err = c.buffers.Get(c.serving, size)
		over.Store(true)
		c.stream.Wake()
	})
	for !over.Load() {
		c.step(0)
	}
	return buffer, err
}

func (c *client) take() *request {
	last := len(c.spare) - 1
	if last < 0 {
		c.made++
		return newRequest(c, c.made-1)
	}
	r := c.spare[last]
	c.spare = c.spare[:last]
	return r
}

func (c *client) recycle(r *request) {
	if r.data != nil {
		c.buffers.Put(r.data)
	}
	r.reset()
	c.spare = append(c.spare, r)
}

// retire ends a request whose reply has left, or never will. It logs a failure only if the client learns of it:
// one whose export has been handed to another process repeats the request there.
func (c *client) retire(r *request, delivered bool) {
	if c.overdue != nil {
		c.overdue.Stop()
		c.overdue = nil
	}
	if delivered && r.failure != nil {
		failure, kind, offset := r.failure, r.command, r.offset
		c.running.Go(func() { c.logFailure(failure, kind, offset) }) // logging may wait
	}
	c.recycle(r)
}

func (c *client) logFailure(failure error, kind command, offset uint64) {
	event := c.server.log.Error().Err(failure).Str("export", c.export.Names[0])
	if kind == commandFlush { // which has no offset
		event.Msg("a flush failed")
		return
	}
	event.Uint64("offset", offset).Msg("I/O failed")
}
