// Package nbd serves disks over the NBD protocol, with simple replies and many requests at once.
package nbd

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rs/zerolog"
)

// Disk is what an export serves. It must be safe for concurrent use, at any offset and length.
type Disk interface {
	io.ReaderAt
	io.WriterAt
	WriteAtFUA(p []byte, offset int64) (int, error)
	// Sync covers every write that has returned, whichever client made it.
	Sync() error
	Discard(offset, length int64) error
}

// Export is a disk on offer.
type Export struct {
	// Names all select the export. The first is the one listed.
	Names     []string
	Disk      Disk
	Size      int64
	BlockSize int
	ReadOnly  bool
	Trim      bool

	order order
}

// Changed reports whether any client has asked to write or trim.
func (e *Export) Changed() bool { return e.order.used.Load() }

// Our choices.
const (
	maxClients = 64
	// shutdownGrace is how long a client may take to accept a reply once the server is stopping.
	shutdownGrace = 5 * time.Second
)

// Serve accepts clients until ctx ends, and returns when the requests
// that they have sent are answered. It closes listener.
func Serve(ctx context.Context, listener net.Listener, exports []*Export, log zerolog.Logger) error {
	s := newServer(exports, log)
	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	clients.Go(func() {
		<-ctx.Done()
		_ = listener.Close()
	})
	seats := make(chan struct{}, maxClients)
	for {
		conn, err := listener.Accept()
		if err != nil {
			if ctx.Err() != nil {
				return nil
			}
			return err
		}
		select {
		case seats <- struct{}{}:
			clients.Go(func() {
				defer func() { <-seats }()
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
	exports []*Export
	log     zerolog.Logger
	clients atomic.Int64 // past the handshake
}

func newServer(exports []*Export, log zerolog.Logger) *server {
	log = log.Sample(&zerolog.BurstSampler{Burst: 10, Period: time.Second}) // a dead disk fails everything
	return &server{exports: exports, log: log}
}

// client is one connection.
type client struct {
	conn    net.Conn
	in      *bufio.Reader
	server  *server
	budget  *budget
	writing sync.Mutex // keeps a reply in one piece
}

func (s *server) serveClient(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() {
		_ = conn.SetReadDeadline(time.Now())
		_ = conn.SetWriteDeadline(time.Now().Add(shutdownGrace))
	})()
	c := &client{conn: conn, in: bufio.NewReaderSize(conn, 64<<10), server: s, budget: &budget{clients: &s.clients, returned: make(chan struct{}, 1)}}
	export, err := c.negotiate(s.exports)
	if export != nil && err == nil {
		err = c.transmit(ctx, export)
	}
	left := errors.Is(err, io.EOF) || errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)
	if err != nil && !left && ctx.Err() == nil {
		s.log.Warn().Err(err).Msg("NBD client dropped")
	}
}
