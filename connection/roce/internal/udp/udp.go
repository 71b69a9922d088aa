// Package udp moves datagrams in batches, with segmentation offload where there is any.
package udp

import (
	"net"
	"net/netip"
	"sync"

	"github.com/srpinit/srpinit/internal/aio"
)

// Options are a socket's settings.
type Options struct {
	// TOS is that of the datagrams which the socket itself sends.
	TOS TOS
	// ECN asks for the TOS of each datagram received. Otherwise it reads as zero.
	ECN bool
	// NoGSO sends each datagram on its own.
	NoGSO bool
}

// Deliver takes one datagram, which it may not keep.
type Deliver func(from netip.AddrPort, tos TOS, datagram []byte)

// Flow sends from one source port.
type Flow interface {
	// Write sends a batch. It may be called concurrently.
	Write(to netip.AddrPort, b *Batch) error
	// Segments reports whether a batch may join datagrams for segmentation offload.
	Segments() bool
	Close() error
}

// Socket is a bound UDP socket.
type Socket interface {
	Flow
	// NewFlow opens another source port on the same address. Switches and bonds choose a link by it.
	NewFlow(tos TOS) (f Flow, port uint16, err error)
	// Serve calls drain whenever datagrams have come, until that fails or the socket is closed.
	// drain must call Read until there are no more.
	Serve(drain func() error) error
	// Read passes a batch of datagrams to deliver. It does not wait. One goroutine at a time may call it.
	Read(deliver Deliver) (more bool, err error)
	// ReceiveBuffer returns the bytes that the kernel will queue for us.
	ReceiveBuffer() int
}

// Shared is a socket that any goroutine can read.
type Shared interface {
	// Mute keeps datagrams from waking Serve, until a matching Unmute.
	Mute()
	Unmute()
	aio.Lender
}

// New takes over conn. A [*net.UDPConn] must be unconnected, and gets the fast path.
func New(conn net.PacketConn, opts Options) (Socket, error) {
	if c, ok := conn.(*net.UDPConn); ok {
		return newKernelSocket(c, opts)
	}
	return &plainSocket{PacketConn: conn, buf: make([]byte, maxRunBytes)}, nil
}

// Linux's limits on one segmented send.
const (
	maxRunSegments = 64
	maxRunBytes    = 65000
)

// Our choices: a batch should stay in the cache between being built and being sent.
const (
	batchBytes = 256 << 10
	batchRuns  = 64
)

// A run of datagrams begins skew bytes past a multiple of alignment. That aligns the payload behind a header of 12 or
// 28 bytes, as most have. On some processors, Go copies unaligned memory one byte at a time.
const (
	alignment = 16
	skew      = 4
)

// run is datagrams that leave in one send. All have the same size, but the last may be shorter.
type run struct {
	start, end  int
	size, count int
}

// takes reports whether a datagram of n bytes can join r.
func (r *run) takes(n int) bool {
	length := r.end - r.start
	return n <= r.size && length == r.size*r.count && r.count < maxRunSegments && length+n <= maxRunBytes
}

// Batch is datagrams for one destination, back to back.
type Batch struct {
	buf  []byte
	runs []run
	join bool
	sys  sendScratch
}

var batches = sync.Pool{New: func() any {
	return &Batch{buf: make([]byte, 0, batchBytes), runs: make([]run, 0, batchRuns)}
}}

// NewBatch takes an empty batch for s from a pool.
func NewBatch(s Flow) *Batch {
	b, _ := batches.Get().(*Batch)
	b.buf = b.buf[:0]
	b.runs = b.runs[:0]
	b.join = s.Segments()
	return b
}

// Release returns b to the pool.
func (b *Batch) Release() { batches.Put(b) }

// Empty reports whether b holds nothing.
func (b *Batch) Empty() bool { return len(b.runs) == 0 }

// Fits reports whether a datagram of up to n bytes should be added. Each run costs both kernels a pass through their
// network stacks. So a batch ends with a full run rather than begin one that it would have to cut short.
func (b *Batch) Fits(n int) bool {
	if b.join && !b.Empty() && !b.last().takes(b.last().size) {
		n = maxRunBytes
	}
	return len(b.runs) < batchRuns && len(b.buf)+alignment+n <= cap(b.buf)
}

func (b *Batch) last() *run { return &b.runs[len(b.runs)-1] }

// Add makes room for a datagram of n bytes, and returns the IPv4 identification that it will have:
// Linux gives an unconnected socket's unfragmentable sends 0, and counts up through their segments.
func (b *Batch) Add(n int) (datagram []byte, id uint16) {
	start := len(b.buf)
	if b.join && !b.Empty() && b.last().takes(n) {
		r := b.last()
		r.end, r.count = r.end+n, r.count+1
		b.buf = b.buf[:r.end]
		return b.buf[start:], uint16(r.count - 1)
	}
	start += (skew - start) & (alignment - 1)
	b.buf = b.buf[:start+n]
	b.runs = append(b.runs, run{start, start + n, n, 1})
	return b.buf[start:], 0
}
