package nbd

import (
	"context"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// scriptedListener fails with each of its errors, and then accepts the connections that it is sent.
type scriptedListener struct {
	net.Listener
	errs   []error
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newScriptedListener(errs ...error) *scriptedListener {
	return &scriptedListener{errs: errs, conns: make(chan net.Conn, 1), closed: make(chan struct{})}
}

func (l *scriptedListener) Accept() (net.Conn, error) {
	if len(l.errs) > 0 {
		err := l.errs[0]
		l.errs = l.errs[1:]
		return nil, os.NewSyscallError("accept4", err)
	}
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *scriptedListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func TestServeOutlastsAShortage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		listener := newScriptedListener(syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS)
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		result := make(chan error, 1)
		go func() { result <- Serve(ctx, listener, new(Catalog), zerolog.Nop()) }()

		began := time.Now()
		near, far := net.Pipe()
		check.NoError(t, near.SetDeadline(began.Add(time.Minute)))
		listener.conns <- far
		peer{Conn: near, t: t}.want("NBDMAGICIHAVEOPT\x00\x03")
		check.That(t, time.Since(began) > 0, "it retried without a pause")
		stop()
		check.NoError(t, <-result)
	})
}

func TestServeEndsWithItsListener(t *testing.T) {
	listener := newScriptedListener()
	check.NoError(t, listener.Close())
	check.ErrorIs(t, Serve(t.Context(), listener, new(Catalog), zerolog.Nop()), net.ErrClosed)
}

func TestAnExportThatIsRemovedDuringTheHandshakeServesNothing(t *testing.T) {
	s := export(new(fakeDisk))
	p := connect(t, s)
	s.exports.Remove(s.exports.list()[0])
	check.NoError(t, p.SetReadDeadline(time.Now().Add(time.Minute)))
	p.choose("0")
	p.wantEnd()
}
