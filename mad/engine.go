package mad

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Config sets an engine's timers and limits. A zero field takes its default.
type Config struct {
	// The wait after the nth attempt is Timeout × n², up to MaxTimeout (100 ms, 1 s).
	// A MaxTimeout below Timeout counts as Timeout.
	Timeout, MaxTimeout time.Duration
	// Attempts is how often a request, or one window of an RMPP transfer, is sent (7).
	Attempts int
	// TransferTimeout and MaxMessage bound the time and the bytes of one incoming RMPP message (40 s, 8 MiB).
	TransferTimeout time.Duration
	MaxMessage      int
}

// Handler receives an unsolicited message and may keep it.
// It runs on the engine's only reader, so it must not block.
type Handler func(from Addr, m Message)

// Tap sees a datagram as it goes to or comes from the port. It is called
// concurrently, and must neither block nor keep b.
type Tap func(sent bool, peer Addr, b []byte)

// Stats counts what an engine has done.
type Stats struct {
	Sent, Retried, TimedOut uint64
	// Dropped counts malformed, stray, late and duplicate datagrams.
	Dropped uint64
	// Queued counts the requests that had to wait because of [Engine.Limit].
	Queued uint64
}

type route struct {
	class  Class
	method Method
}

// Engine runs transactions on one port. It is safe for concurrent use.
type Engine struct {
	port      Port
	cfg       Config
	closePort func() error
	tap       atomic.Pointer[Tap]
	running   sync.WaitGroup // the reader, and a deadline for each incoming transfer
	done      chan struct{}  // closed when the reader has gone
	err       error          // why; readable after done

	sent, retried, timedOut, dropped, queued atomic.Uint64

	mu       sync.Mutex
	lastID   transactionID
	pending  map[transactionID]*exchange
	handlers map[route]Handler
	lanes    map[Class]*lane
	outbound map[transferID]*outbound
	inbound  inboundTable
}

// New starts an engine, which owns port from then on.
func New(port Port, cfg Config) *Engine {
	cfg.Timeout = cmp.Or(cfg.Timeout, defaults.MADTimeout)
	cfg.MaxTimeout = max(cmp.Or(cfg.MaxTimeout, defaults.MADMaxTimeout), cfg.Timeout)
	cfg.Attempts = cmp.Or(cfg.Attempts, defaults.MADAttempts)
	cfg.TransferTimeout = cmp.Or(cfg.TransferTimeout, defaults.RMPPTimeout)
	cfg.MaxMessage = cmp.Or(cfg.MaxMessage, defaults.RMPPMaxMessage)
	e := &Engine{
		port:      port,
		cfg:       cfg,
		closePort: sync.OnceValue(port.Close),
		done:      make(chan struct{}),
		lastID:    transactionID(rand.Uint32()), // an earlier process may still have replies on the way
		pending:   make(map[transactionID]*exchange),
		handlers:  make(map[route]Handler),
		lanes:     make(map[Class]*lane),
		outbound:  make(map[transferID]*outbound),
		inbound:   inboundTable{byID: make(map[transferID]*inbound)},
	}
	e.running.Go(e.read)
	return e
}

// Close closes the port, fails every transaction and transfer with [net.ErrClosed] and waits for the
// engine's goroutines.
func (e *Engine) Close() error {
	defer e.running.Wait()
	return e.closePort()
}

// Err returns why the engine has stopped, or nil while it runs.
func (e *Engine) Err() error {
	select {
	case <-e.done:
		return e.err
	default:
		return nil
	}
}

// Handle routes unsolicited messages of a class and method to h; nil removes the route.
// A Get or Set without a route is answered as unsupported.
func (e *Engine) Handle(class Class, method Method, h Handler) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.handlers[route{class, method}] = h
}

// SetTap shows every later datagram to tap, malformed ones too.
func (e *Engine) SetTap(tap Tap) { e.tap.Store(&tap) }

func (e *Engine) show(sent bool, peer Addr, b []byte) {
	if tap := e.tap.Load(); tap != nil && *tap != nil {
		(*tap)(sent, peer, b)
	}
}

// Send transmits m once, as it is, in one datagram, and expects no response.
func (e *Engine) Send(to Addr, m Message) error { return e.send(to, m.mad(), 0) }

func (e *Engine) send(to Addr, m ib.MAD, wait time.Duration) error {
	if len(m.Data) > ib.MADDataLen {
		return fmt.Errorf("%d bytes do not fit a MAD", len(m.Data))
	}
	to.QPN = cmp.Or(to.QPN, ib.GSIQPN)
	to.PKey = cmp.Or(to.PKey, ib.DefaultPKey)
	b := m.Append(nil)
	e.show(true, to, b) // first, or the answer could be shown before it
	if err := e.port.Send(to, b, wait); err != nil {
		return fmt.Errorf("send to %v: %w", to, err)
	}
	e.sent.Add(1)
	return nil
}

// Stats returns the counters.
func (e *Engine) Stats() Stats {
	return Stats{e.sent.Load(), e.retried.Load(), e.timedOut.Load(), e.dropped.Load(), e.queued.Load()}
}

func (e *Engine) read() {
	defer close(e.done)
	buf := make([]byte, ib.MADLen)
	for {
		n, from, err := e.port.Recv(buf)
		if err != nil {
			e.err = fmt.Errorf("management port: %w (%w)", net.ErrClosed, err)
			return
		}
		e.show(false, from, buf[:n])
		var m ib.MAD
		if m.Parse(bytes.Clone(buf[:n])) != nil || !e.dispatch(from, m) {
			e.dropped.Add(1)
		}
	}
}

func (e *Engine) dispatch(from Addr, m ib.MAD) (wanted bool) {
	if m.RMPP().Active {
		return e.dispatchRMPP(from, m)
	}
	return e.deliver(from, message(m, false))
}

// deliver hands a whole message to its transaction or handler.
func (e *Engine) deliver(from Addr, m Message) (wanted bool) {
	if m.Method&ib.MethodResponse != 0 {
		return e.complete(from, m)
	}
	e.mu.Lock()
	h := e.handlers[route{m.Class, m.Method}]
	e.mu.Unlock()
	switch {
	case h != nil:
		h(from, m)
		return true
	case m.Method == ib.MethodGet || m.Method == ib.MethodSet:
		return e.Send(from, m.Response(ib.StatusBadAttribute, nil)) == nil
	}
	return false
}
