package connection

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// Config tunes the handshake. A zero field takes its default.
type Config struct {
	// Timeout is the wait for each answer (250 ms), rounded up to 4.096 µs times a power of two.
	Timeout time.Duration
	// Attempts is how often a REQ is sent, at most 16 (16).
	Attempts int
	// ACKTimeout is the peer's retransmission timer (125 ms), rounded like Timeout.
	ACKTimeout time.Duration
	// RetryCount and RNRRetryCount limit the peer's retransmissions, from 1 to 7 (7).
	RetryCount, RNRRetryCount int
	// TrafficClass is that of the connections which we dial (0). Its ECN bits are ignored.
	TrafficClass TrafficClass
}

const (
	// maxConns bounds what a flood of REQs can allocate. It is our choice.
	maxConns = 4096
	// responderResources is the READs that we serve at once; ib_srpt needs 4 whatever we offer.
	// The pacer of package roce counts on this figure.
	responderResources = 4
)

var errTooManyConns = errors.New("too many connections")

// Manager is the connection manager of one port. It is safe for concurrent use.
type Manager struct {
	mads      *mad.Engine
	transport Transport
	cfg       Config
	timeout   ib.Timeout
	dropped   atomic.Uint64
	running   sync.WaitGroup // one for each of conns

	mu        sync.Mutex
	closed    bool
	conns     map[ib.CommID]*managedLink
	offered   map[caller]*managedLink // those of conns that the peer dialled
	timewait  []caller                // recently ended, so that a late REQ does not start them again
	listeners map[ServiceID]func(*Offer)
}

// NewManager takes over the connection management class of mads.
func NewManager(mads *mad.Engine, transport Transport, cfg Config) *Manager {
	cfg.Attempts = min(cmp.Or(cfg.Attempts, defaults.CMAttempts), 16)
	cfg.ACKTimeout = cmp.Or(cfg.ACKTimeout, defaults.ACKTimeout)
	cfg.RetryCount = min(cmp.Or(cfg.RetryCount, defaults.RetryCount), 7)
	cfg.RNRRetryCount = min(cmp.Or(cfg.RNRRetryCount, defaults.RetryCount), 7)
	m := &Manager{
		mads:      mads,
		transport: transport,
		cfg:       cfg,
		timeout:   ib.TimeoutAtLeast(cmp.Or(cfg.Timeout, defaults.CMTimeout)),
		conns:     make(map[ib.CommID]*managedLink),
		offered:   make(map[caller]*managedLink),
		listeners: make(map[ServiceID]func(*Offer)),
	}
	mads.Handle(ib.ClassCM, ib.MethodSend, m.receive)
	return m
}

// Close disconnects every connection and waits until all have ended.
func (m *Manager) Close() {
	m.mu.Lock()
	m.closed = true
	conns := make([]*managedLink, 0, len(m.conns))
	for _, c := range m.conns {
		conns = append(conns, c)
	}
	m.mu.Unlock()
	for _, c := range conns {
		c.qp.Stop(net.ErrClosed)
	}
	m.running.Wait()
}

// Dropped counts the messages that were malformed or belonged to no connection.
func (m *Manager) Dropped() uint64 { return m.dropped.Load() }

// newLink registers a connection, which the caller must release.
// Its IDs are random, so that they differ from those of a crashed predecessor.
func (m *Manager) newLink(peer mad.Addr) (*managedLink, error) {
	qp, err := m.transport.NewQueuePair(peer)
	if err != nil {
		return nil, err
	}
	c := &managedLink{
		Channel:    qp,
		m:          m,
		qp:         qp,
		peer:       peer,
		receivePSN: PSN(rand.Uint32N(1 << 24)),
		inbox:      make(chan message, 8),
		ended:      make(chan struct{}),
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		err = net.ErrClosed
	} else if len(m.conns) >= maxConns {
		err = errTooManyConns
	}
	if err != nil {
		qp.Stop(err)
		return nil, err
	}
	for c.ids.Local == 0 || m.conns[c.ids.Local] != nil {
		c.ids.Local = ib.CommID(rand.Uint32())
	}
	m.conns[c.ids.Local] = c
	m.running.Add(1)
	return c, nil
}

func (m *Manager) release(c *managedLink) {
	const remembered = 256
	m.mu.Lock()
	delete(m.conns, c.ids.Local)
	if m.offered[c.caller] == c {
		delete(m.offered, c.caller)
		if c.accepted { // a rejected REQ is judged again, in case the REJ was lost
			m.timewait = append(slices.Delete(m.timewait, 0, len(m.timewait)/remembered), c.caller)
		}
	}
	m.mu.Unlock()
	close(c.ended)
	m.running.Done()
}

// message is a CM message with the IDs that it carries.
type message struct {
	mad.Message
	ids ib.CommIDs
}

// receive routes a message by its communication IDs; CM does not match on TIDs.
func (m *Manager) receive(from mad.Addr, raw mad.Message) {
	msg := message{Message: raw}
	if raw.Version != ib.VersionCM || msg.ids.Parse(raw.Data) != nil {
		m.dropped.Add(1)
		return
	}
	if msg.Attribute == ib.AttrREQ {
		m.receiveREQ(from, msg)
		return
	}
	m.mu.Lock()
	c := m.conns[msg.ids.Remote]
	if msg.ids.Remote == 0 { // a caller that gave up before it saw our REP
		c = m.offered[caller{from.GID, from.LID, msg.ids.Local}]
	}
	m.mu.Unlock()
	if c != nil && c.peer.GID == from.GID {
		c.deliver(msg)
		return
	}
	m.dropped.Add(1)
	// Unanswered, the peer would hold on to its end through all its retries.
	ids := ib.CommIDs{Local: msg.ids.Remote, Remote: msg.ids.Local}
	switch msg.Attribute {
	case ib.AttrDREQ:
		m.answer(from, msg, ib.AttrDREP, &ids)
	case ib.AttrREP:
		m.answer(from, msg, ib.AttrREJ, &ib.REJ{CommIDs: ids, Subject: ib.SubjectREP, Reason: ib.RejectInvalidCommID})
	}
}

type encoder interface{ Append([]byte) []byte }

func (m *Manager) send(to mad.Addr, tid mad.TID, attribute mad.Attribute, body encoder) error {
	return m.mads.Send(to, mad.Message{
		Class: ib.ClassCM, Version: ib.VersionCM, Method: ib.MethodSend,
		TID: tid, Attribute: attribute, Data: body.Append(nil),
	})
}

// answer replies to question. It ignores a send error: like a lost answer, it makes the peer ask again.
func (m *Manager) answer(to mad.Addr, question message, attribute mad.Attribute, body encoder) {
	_ = m.send(to, question.TID, attribute, body)
}
