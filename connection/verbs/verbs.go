// Package verbs opens connections on an RDMA adapter, through rdma-core's libibverbs and librdmacm. It needs no root.
//
// It works only in a program that was built with cgo and the build tag verbs. In any other, [Dialer.Dial] fails
// with [ErrNotBuilt].
//
// A connection serves an initiator, and differs from one of package roce in these ways:
//
//   - It copies each buffer through registered memory of its own, so Register can fail with [connection.ErrFull].
//   - Without memory windows, its regions share two keys, which are valid until it ends.
//     So revoke them with [connection.Conn.Revoke].
//   - An adapter does not count the bytes that it moves. The connection notices only the pages that were not written.
//   - It receives messages of up to 2 KiB, and starts no RDMA READ or WRITE.
//   - It cannot follow a redirect, because the kernel hides the new address.
package verbs

import (
	"cmp"
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/connection/verbs/internal/pool"
	"github.com/srpinit/srpinit/internal/support/defaults"
)

var (
	// ErrNotBuilt says that the program lacks the build tag verbs.
	ErrNotBuilt = errors.New("this program was built without verbs")
	// ErrNoDevice says that a device in /dev/infiniband, or the adapter's library, is missing or may not be used.
	ErrNoDevice = errors.New("cannot open the adapter")
)

// Config sizes and tunes each connection. A zero field takes its default.
type Config struct {
	// QueueDepth is the most commands that will be outstanding (128).
	QueueDepth int
	// MessageSize is the largest message that will be sent (8260).
	MessageSize int
	// Memory is the bytes for data buffers (16 MiB). No buffer may be larger than half of it.
	Memory int
	// NoWindows does without memory windows, even if the adapter has them.
	NoWindows bool
	// Timeout limits a Dial (4 s).
	Timeout time.Duration
	// PathTimeout is about how long the adapter retransmits to a silent peer (30 s). On iWARP, TCP decides that.
	PathTimeout time.Duration
}

// Our choices.
const (
	// receiveSize holds an SRP response with the longest sense data.
	receiveSize = 2048
	// spareMessages is for those that are no commands, such as task management and a target's own requests.
	spareMessages = 16
	// maxSends keeps the send queue within the limit of any adapter. Further messages wait.
	maxSends = 256
	// queueMemory covers the queues that an adapter's library pins.
	queueMemory = 1 << 20
)

func (c Config) withDefaults() Config {
	c.QueueDepth = cmp.Or(c.QueueDepth, defaults.QueueDepth)
	c.MessageSize = cmp.Or(c.MessageSize, defaults.MaxIULen)
	c.Memory = 2 * pool.RoundUp(cmp.Or(c.Memory, defaults.VerbsMemory)/2)
	c.Timeout = cmp.Or(c.Timeout, defaults.CMTimeout*defaults.CMAttempts)
	c.PathTimeout = cmp.Or(c.PathTimeout, defaults.PathTimeout)
	return c
}

func (c Config) receives() int { return c.QueueDepth + spareMessages }
func (c Config) sends() int    { return min(c.QueueDepth+spareMessages, maxSends) }

// Pinned returns the most bytes that one connection counts against RLIMIT_MEMLOCK.
func (c Config) Pinned() int64 {
	c = c.withDefaults()
	messages := pool.RoundUp(c.receives()*receiveSize) + pool.RoundUp(c.sends()*c.MessageSize)
	return int64(c.Memory) + int64(messages) + queueMemory
}

// Dialer is a [connection.Dialer] on one port of an adapter. It holds no resources, and is safe for concurrent use.
type Dialer struct {
	local   netip.Addr
	cfg     Config
	windows atomic.Bool
}

// NewDialer returns a dialer on the port that has an address. For a [connection.PortService], that is an IP address.
// For any other service it is the GID of an InfiniBand port, and the peer's address chooses the partition.
func NewDialer(local netip.Addr, cfg Config) *Dialer {
	return &Dialer{local: local, cfg: cfg.withDefaults()}
}

// Windows reports whether the dialer's last connection had memory windows.
func (d *Dialer) Windows() bool { return d.windows.Load() }
