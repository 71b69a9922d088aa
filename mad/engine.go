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

	"github.com/srpinit/srpinit/internal/defaults"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Config sets an engine's timers. A zero field takes its default.
type Config struct {
	// The wait after the nth attempt is Timeout × n², up to MaxTimeout (100 ms, 1 s).
	// A MaxTimeout below Timeout counts as Timeout.
	Timeout, MaxTimeout time.Duration
	// Attempts is how often a request is sent (7).
	Attempts int
}

// Handler receives an unsolicited message and may keep it.
// It runs on the engine's only reader, so it must not block.
type Handler func(from Addr, m Message)

// Stats counts what an engine has done.
type Stats struct {
	Sent, Retried, TimedOut uint64
	// Dropped counts malformed, stray, late and duplicate datagrams.
	Dropped uint64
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
	done      chan struct{} // closed when the reader has gone
	err       error         // why; readable after done

	sent, retried, timedOut, dropped atomic.Uint64

	mu       sync.Mutex
	lastID   transactionID
	pending  map[transactionID]*transaction
	handlers map[route]Handler
}

// New starts an engine, which owns port from then on.
func New(port Port, cfg Config) *Engine {
	cfg.Timeout = cmp.Or(cfg.Timeout, defaults.MADTimeout)
	cfg.MaxTimeout = max(cmp.Or(cfg.MaxTimeout, defaults.MADMaxTimeout), cfg.Timeout)
	cfg.Attempts = cmp.Or(cfg.Attempts, defaults.MADAttempts)
	e := &Engine{
		port:      port,
		cfg:       cfg,
		closePort: sync.OnceValue(port.Close),
		done:      make(chan struct{}),
		lastID:    transactionID(rand.Uint32()), // an earlier process may still have replies on the way
		pending:   make(map[transactionID]*transaction),
		handlers:  make(map[route]Handler),
	}
	go e.read()
	return e
}

// Close closes the port, fails every transaction with [net.ErrClosed] and waits for the reader.
func (e *Engine) Close() error {
	err := e.closePort()
	<-e.done
	return err
}

// Handle routes unsolicited messages of a class and method to h; nil removes the route.
// A Get or Set without a route is answered as unsupported.
func (e *Engine) Handle(class Class, method Method, h Handler) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.handlers[route{class, method}] = h
}

// Send transmits m once, as it is, and expects no response.
func (e *Engine) Send(to Addr, m Message) error { return e.send(to, m, 0) }

func (e *Engine) send(to Addr, m Message, wait time.Duration) error {
	if len(m.Data) > ib.MADDataLen {
		return fmt.Errorf("%d bytes do not fit a MAD", len(m.Data))
	}
	to.QPN, to.PKey = cmp.Or(to.QPN, ib.GSIQPN), cmp.Or(to.PKey, ib.DefaultPKey)
	if err := e.port.Send(to, (*ib.MAD)(&m).Append(nil), wait); err != nil {
		return fmt.Errorf("send to %v: %w", to, err)
	}
	e.sent.Add(1)
	return nil
}

// Stats returns the counters.
func (e *Engine) Stats() Stats {
	return Stats{e.sent.Load(), e.retried.Load(), e.timedOut.Load(), e.dropped.Load()}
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
		var m ib.MAD
		if m.Parse(bytes.Clone(buf[:n])) != nil || !e.dispatch(from, Message(m)) {
			e.dropped.Add(1)
		}
	}
}

func (e *Engine) dispatch(from Addr, m Message) (wanted bool) {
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
