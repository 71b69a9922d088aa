//go:build verbs

package verbs

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/verbs/internal/rdma"
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/mad"
)

// confirmTime is our choice: the wait for a peer to confirm a disconnection.
const confirmTime = time.Second

// These can pass, as silence can.
var (
	errPortDown = fmt.Errorf("%w: the local port is not active", connection.ErrTimeout)
	errNewLID   = fmt.Errorf("%w: the local port has a new LID", connection.ErrTimeout)
	errMoved    = fmt.Errorf("%w: the local address has moved to another port", connection.ErrTimeout)
	errRemoved  = fmt.Errorf("%w: the adapter has been removed", connection.ErrTimeout)
)

// link is a [connection.Link]. This file has its life; dial.go opens it.
type link struct {
	peer mad.Addr
	cfg  Config

	// These do not change once it is open.
	id         *rdma.ID
	port       rdma.Port
	lid        mad.LID
	isIWARP    bool
	hasWindows bool
	abilities  rdma.Abilities
	events     *completionEvents
	handoff    *aio.Handoff
	unwatch    func()

	running  sync.WaitGroup // the reader, the handoff and the invalidations' timer
	done     chan struct{}
	ended    chan struct{} // closed when all is released
	closeErr error         // readable after ended

	// polling is held while messages are handled, so their memory stays mapped. It is taken before mu.
	polling sync.Mutex
	inbox   inbox
	// busy says that the last batch had several messages, and settled that no message can wait without an event.
	busy, settled atomic.Bool

	mu sync.Mutex
	// err says why it has ended. From then on, only release uses qp and its memory.
	err     error
	qp      *rdma.QueuePair
	outbox  outbox
	buffers buffers
	handler func([]byte)
	onRoom  func()
	holds   int  // the pollers and drivers that will post when they have finished
	starved bool // onRoom is owed a call
	// invalidation limits how long a revoked window waits. It runs while timing is set.
	invalidation *time.Timer
	timing       bool
}

func newLink(peer mad.Addr, cfg Config) *link {
	return &link{peer: peer, cfg: cfg, done: make(chan struct{}), ended: make(chan struct{})}
}

// allocate makes the queue pair and its memory, ready for the peer's first message.
func (l *link) allocate() (err error) {
	l.abilities, err = l.port.Abilities()
	if err != nil {
		return err
	}
	windows := 0
	if l.abilities.Windows && !l.cfg.NoWindows {
		windows = l.cfg.windows()
	}
	l.qp, err = rdma.NewQueuePair(l.id, l.cfg.sends()+opsPerWindow*windows, l.cfg.receives())
	if err != nil {
		return err
	}
	l.events, err = newCompletionEvents(l.qp.EventFD())
	if err != nil {
		return err
	}
	if err := l.inbox.open(l.qp, l.cfg.receives()); err != nil {
		return err
	}
	if err := l.outbox.open(l.qp, l.cfg.sends(), l.cfg.MessageSize); err != nil {
		return err
	}
	if err := l.buffers.open(l.qp, l.cfg.Memory, windows); err != nil {
		return err
	}
	return l.qp.Post()
}

// start runs an established link until it ends. Close waits for that.
func (l *link) start() (err error) {
	l.unwatch, err = watch(l)
	if err != nil {
		return err
	}
	l.handoff = aio.NewHandoff(l, l.events)
	l.invalidation = time.NewTimer(invalidationTime)
	l.running.Go(l.invalidateWhenLate)
	l.running.Go(l.read)
	l.running.Go(func() { l.handoff.Run(l.done) })
	l.checkPort() // for an event during the handshake
	go l.supervise()
	return nil
}

func (l *link) Peer() mad.Addr        { return l.peer }
func (l *link) Done() <-chan struct{} { return l.done }

func (l *link) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

func (l *link) Abort(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.abortLocked(cause)
}

func (l *link) abortLocked(cause error) {
	if l.err != nil {
		return
	}
	l.err = cause
	l.qp.Stop()
	close(l.done)
	l.id.Wake()
}

func (l *link) Close() error {
	l.Abort(net.ErrClosed)
	<-l.ended
	return l.closeErr
}

// checkPort ends the link if its port can no longer carry it. The adapter would only retransmit for a while.
// The query can be slow, so it holds no lock. The caller keeps the device open.
func (l *link) checkPort() {
	switch state, err := l.port.State(); {
	case err != nil: // if the adapter has failed, its events say so
	case !state.Active:
		l.Abort(errPortDown)
	case state.LID != l.lid:
		l.Abort(errNewLID)
	}
}

// supervise waits for the link's end, and then disconnects and releases it.
func (l *link) supervise() {
	defer close(l.ended)
	cause := l.awaitEnd()
	l.Abort(cause)
	err := l.id.Disconnect()
	l.release()
	switch {
	case l.isIWARP:
		l.closeErr = unconfirmed(l.Err())
	case errors.Is(cause, connection.ErrDisconnected):
	case err != nil:
		l.closeErr = fmt.Errorf("disconnect: %w", err)
	default:
		l.closeErr = l.awaitConfirmation()
	}
	l.closeID(l.Err())
}

// awaitEnd returns the cause once the connection manager has ended the link, or an error after Abort.
func (l *link) awaitEnd() error {
	for {
		e, err := l.id.NextEvent()
		if err != nil {
			return err
		}
		switch e.Kind {
		case rdma.Disconnected, rdma.Rejected:
			if l.isIWARP && e.Errno != 0 {
				return fmt.Errorf("%w from %v: %w", connection.ErrTimeout, l.peer, e.Errno)
			}
			return connection.ErrDisconnected
		case rdma.DeviceRemoved:
			return errRemoved
		case rdma.AddressChanged:
			return errMoved
		default:
		}
	}
}

// unconfirmed is the result of a disconnection on iWARP. That has no confirmation, and does not say which end has
// closed the connection. So a link counts as closed only if it was working until its owner closed it.
func unconfirmed(cause error) error {
	if errors.Is(cause, net.ErrClosed) {
		return nil
	}
	return fmt.Errorf("disconnect: iWARP does not confirm it, after: %w", cause)
}

// awaitConfirmation fails unless the peer has closed its end.
func (l *link) awaitConfirmation() error {
	l.id.SetDeadline(time.Now().Add(confirmTime))
	for {
		e, err := l.id.NextEvent()
		switch {
		case err != nil, e.Errno != 0, e.Kind == rdma.DeviceRemoved:
			return fmt.Errorf("disconnect: %w from %v in %v", connection.ErrTimeout, l.peer, confirmTime)
		case e.Kind == rdma.Disconnected:
			return nil
		}
	}
}

// release frees all but the ID, of a link that has ended or was never started. It may be called again.
func (l *link) release() {
	if l.unwatch != nil {
		l.unwatch()
		l.unwatch = nil
	}
	if l.events != nil {
		l.events.close()
	}
	l.running.Wait()
	l.polling.Lock()
	defer l.polling.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.qp != nil {
		l.qp.Close()
	}
	// A driver may keep the link for long.
	l.qp, l.handler, l.onRoom = nil, nil, nil
	l.inbox, l.outbox, l.buffers = inbox{}, outbox{}, buffers{}
}

// closeID is the last step of a link that has ended for that cause.
func (l *link) closeID(cause error) {
	l.id.Close()
	if errors.Is(cause, errRemoved) {
		rdma.ForgetRemovedDevices()
	}
}

var errInitiator = fmt.Errorf("a connection on an adapter starts no RDMA READ or WRITE: %w", errors.ErrUnsupported)

func (*link) Write(connection.Region, []byte, func(error)) error { return errInitiator }
func (*link) Read(connection.Region, []byte, func(error)) error  { return errInitiator }
