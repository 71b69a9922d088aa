// Package nbd serves disks over the NBD protocol, with simple replies and many requests at once.
package nbd

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/support/bufpool"
)

// Disk is what an export serves. It must be safe for concurrent use, at any offset and length.
type Disk interface {
	io.ReaderAt
	io.WriterAt
	aio.Starter
	WriteAtFUA(p []byte, offset int64) (int, error)
	// Sync covers every write that has returned, whichever client made it.
	Sync() error
	Discard(offset, length int64) error
	// WriteZeroes works whatever Limits says: a predecessor may have offered it.
	WriteZeroes(offset, length int64, unmap bool) error
	Limits() disk.Limits
}

// Export is a disk that clients can open.
type Export struct {
	// Names all select the export. The first is the one listed.
	Names []string
	// MoreNames, if set, returns further names, which may come while it is served.
	MoreNames func() []string
	Disk      Disk
	// Size is the size at the start. Len returns the present one.
	Size      int64
	BlockSize int
	// ReadOnly refuses changes for good. See also [Export.Protect].
	ReadOnly bool
	Trim     bool

	order     order
	grown     atomic.Int64
	protected atomic.Bool
	clients   connSet
}

// Protect says whether the disk is write-protected. While it is, changes fail, and new clients are told so.
func (e *Export) Protect(protected bool) { e.protected.Store(protected) }

// Protected returns what Protect was last told.
func (e *Export) Protected() bool { return e.protected.Load() }

// Writable reports whether the export takes changes now.
func (e *Export) Writable() bool { return !e.ReadOnly && !e.protected.Load() }

// Grow raises the export's size, for new clients and for one that is told by other means.
func (e *Export) Grow(size int64) { e.grown.Store(size) }

// Len returns the present size.
func (e *Export) Len() int64 { return max(e.Size, e.grown.Load()) }

// InUse reports whether a client has the export open.
func (e *Export) InUse() bool { return !e.clients.empty() }

// Users returns the process IDs of the clients that have the export open.
func (e *Export) Users() []int { return e.clients.processes() }

// Changed reports whether any client has asked to change the disk.
func (e *Export) Changed() bool { return e.order.used.Load() }

// Our choices.
const (
	maxClients = 64
	readBuffer = 64 << 10
	// shutdownGrace is how long a client may take to accept a reply once the server is stopping.
	shutdownGrace = 5 * time.Second
	// The pause after a failed Accept doubles from the first value to the second.
	minAcceptPause, maxAcceptPause = 5 * time.Millisecond, time.Second
)

// Serve accepts clients until ctx ends, and returns when the requests
// that they have sent are answered. It closes listener.
func Serve(ctx context.Context, listener net.Listener, exports *Catalog, log zerolog.Logger) error {
	s := newServer(exports, log)
	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	clients.Go(func() {
		<-ctx.Done()
		_ = listener.Close()
	})
	slots := make(chan struct{}, maxClients)
	for {
		conn, err := s.accept(ctx, listener)
		if err != nil {
			if ctx.Err() != nil {
				return nil
			}
			return err
		}
		select {
		case slots <- struct{}{}:
			clients.Go(func() {
				defer func() { <-slots }()
				s.serveClient(ctx, conn)
			})
		default:
			s.log.Warn().Int("limit", maxClients).Msg("too many NBD clients: refusing one")
			_ = conn.Close()
		}
	}
}

// server is what the clients share.
type server struct {
	exports *Catalog
	log     zerolog.Logger
	clients atomic.Int64 // past the handshake
	// take turns a connection into a stream, or closes it.
	take func(net.Conn) (stream, error)
}

func newServer(exports *Catalog, log zerolog.Logger) *server {
	log = log.Sample(&zerolog.BurstSampler{Burst: 10, Period: time.Minute}) // a dead disk fails everything
	return &server{exports: exports, log: log, take: takeSocket}
}

// accept returns the next client. It retries until the listener is closed or ctx ends,
// because a lack of descriptors or memory passes, and must not take the disks away.
func (s *server) accept(ctx context.Context, listener net.Listener) (net.Conn, error) {
	for pause := minAcceptPause; ; pause = min(2*pause, maxAcceptPause) {
		conn, err := listener.Accept()
		if err == nil || errors.Is(err, net.ErrClosed) {
			return conn, err
		}
		s.log.Error().Err(err).Msg("cannot accept an NBD client; trying again")
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// bufferSource bounds the buffers of requests. While its Get waits, no request is read.
type bufferSource interface {
	// TryGet returns nil where Get would wait.
	TryGet(size int) *bufpool.Buffer
	Get(ctx context.Context, size int) (*bufpool.Buffer, error)
	Put(*bufpool.Buffer)
}

// ServeKernel serves Linux's NBD driver, which has no handshake, and closes conn. It returns nil if the driver has
// asked to disconnect. Once ctx has ended, it hangs up and sends no later result, so a successor gets those requests.
func ServeKernel(ctx context.Context, conn net.Conn, e *Export, pool *bufpool.Bounded, log zerolog.Logger) error {
	s := newServer(nil, log)
	taken, err := s.take(conn)
	if err != nil {
		return err
	}
	c := &client{server: s, export: e, stream: taken, buffers: pool, serving: ctx}
	return c.transmit()
}

// serve runs the handshake and then the requests of one client, and closes conn.
func (s *server) serve(ctx context.Context, conn net.Conn) error {
	stop := context.AfterFunc(ctx, func() {
		_ = conn.SetReadDeadline(time.Now())
		_ = conn.SetWriteDeadline(time.Now().Add(shutdownGrace))
	})
	export, err := negotiate(conn, s.exports.list())
	stop()
	if export == nil || err != nil {
		_ = conn.Close() // nothing is left to send
		return err
	}
	taken, err := s.take(conn)
	if err != nil {
		return err
	}
	buffers := &budget{clients: &s.clients, returned: make(chan struct{}, 1)}
	c := &client{server: s, export: export, stream: taken, buffers: buffers, serving: ctx, grace: shutdownGrace}
	return c.transmit()
}

// serveClient serves one client, and logs an end that the client has not chosen.
func (s *server) serveClient(ctx context.Context, conn net.Conn) {
	err := s.serve(ctx, conn)
	left := errors.Is(err, io.EOF) || errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)
	if err != nil && !left && !errors.Is(err, net.ErrClosed) && ctx.Err() == nil {
		s.log.Warn().Err(err).Msg("NBD client dropped")
	}
}
