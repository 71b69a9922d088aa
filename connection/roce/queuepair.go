package roce

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce/internal/rc"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// maxWindow is the most packets in flight. It is our choice: 2 MiB at the largest MTU.
const maxWindow = 512

// queuePair is the one owner of a connection's state machine. Whoever has something for the
// machine (a caller, the reader, the timer) drives it under mu, so no I/O waits for a hand-off.
// System calls and callbacks run outside mu.
type queuePair struct {
	e      *Endpoint
	number ib.QPN
	peer   netip.AddrPort
	pkey   ib.PKey
	mtu    int
	timer  *time.Timer
	done   chan struct{}
	// activePeerQPs counts the queue pairs that have packets in flight to this peer. They all share it.
	activePeerQPs *atomic.Int32 //nolint:revive // the plural of QP
	// These are copies of the machine's state, for callers without mu.
	readWindow, responseWindow atomic.Int64
	gap                        atomic.Bool

	mu      sync.Mutex
	machine rc.Machine
	from    source
	handler func([]byte)
	holds   int       // the reader and the drivers that will send when they have finished
	inBatch bool      // the reader is among them
	sending bool      // a goroutine is sending, and will look for more before it stops
	armed   time.Time // when timer fires, or zero
	active  bool      // it is counted in activePeerQPs
	reading bool      // it is counted in the endpoint's readers
	ended   bool      // done is closed
	sendErr error     // the socket's, for the last batch
	icrc    ib.ICRC
	packet  ib.Packet

	late     lateAck
	watchers int // the drivers that call Tick
}

func newQueuePair(e *Endpoint, peer netip.AddrPort, pkey ib.PKey, mtu int) *queuePair {
	q := &queuePair{
		e: e, peer: peer, pkey: pkey, mtu: mtu, timer: time.NewTimer(time.Hour), done: make(chan struct{}),
		activePeerQPs: new(atomic.Int32), from: e.shared(),
	}
	q.timer.Stop()
	return q
}

func (q *queuePair) Number() mad.QPN       { return q.number }
func (q *queuePair) MTU() int              { return q.mtu }
func (q *queuePair) Done() <-chan struct{} { return q.done }

func (q *queuePair) Err() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	err := q.machine.Err()
	if errors.Is(err, connection.ErrTimeout) && q.sendErr != nil {
		return fmt.Errorf("%w; sending fails: %w", err, q.sendErr)
	}
	return err
}

func (q *queuePair) Connect(p connection.Params) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.machine.Err(); err != nil {
		return err
	}
	// Nothing tells us the peer's socket buffer, so we assume one like ours.
	buffer := q.e.payloadBuffer()
	window := min(buffer/(p.MTU+512), maxWindow)
	q.from = q.e.newSource(p.TrafficClass)
	q.machine.Start(rc.Config{Params: p, Window: window, ReceiveBuffer: buffer, PathTimeout: q.e.cfg.PathTimeout})
	q.noteWindowsLocked()
	return nil
}

// Stop ends the queue pair. The run goroutine calls the completions, as the caller may hold a lock that they take.
func (q *queuePair) Stop(cause error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.machine.Fail(cause)
	q.noteEndLocked()
}

func (q *queuePair) Receive(handler func([]byte)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.handler, q.machine.Ready = handler, handler != nil
}

func (q *queuePair) Register(buf []byte, access connection.Access) (connection.Region, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.machine.Err(); err != nil {
		return connection.Region{}, err
	}
	defer q.noteWindowsLocked()
	return q.machine.Memory.Register(buf, access)
}

func (q *queuePair) Invalidate(key connection.RKey) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.machine.Err(); err != nil {
		return 0, err
	}
	defer q.noteWindowsLocked()
	return q.machine.Memory.Invalidate(key)
}

func (q *queuePair) Send(head, body []byte) error {
	q.mu.Lock()
	defer q.sendAndUnlock()
	q.late.sent()
	return q.machine.Send(head, body)
}

func (q *queuePair) Write(to connection.Region, buf []byte, done func(error)) error {
	q.mu.Lock()
	defer q.sendAndUnlock()
	return q.machine.Write(to, buf, done)
}

func (q *queuePair) Read(from connection.Region, buf []byte, done func(error)) error {
	q.mu.Lock()
	defer q.sendAndUnlock()
	return q.machine.Read(from, buf, done)
}
