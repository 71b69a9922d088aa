package nbd

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/aio"
)

// pipeStream is a stream on a [net.Pipe], which synctest can wait for. It has no buffer for replies.
type pipeStream struct {
	conn    net.Conn
	woken   chan struct{}
	ended   atomic.Bool
	running sync.WaitGroup

	reading, writing chan transfer // nil unless a call of conn has begun
	unread           transfer
}

// transfer is the result of a read or a write.
type transfer struct {
	data []byte
	err  error
}

func takePipe(conn net.Conn) (stream, error) {
	return &pipeStream{conn: conn, woken: make(chan struct{}, 1)}, nil
}

// begin makes a call in the background, and returns where its result will be.
func (s *pipeStream) begin(call func([]byte) (int, error), p []byte) chan transfer {
	result := make(chan transfer, 1)
	s.running.Go(func() {
		n, err := call(p)
		result <- transfer{p[:n], err}
		s.Wake()
	})
	return result
}

func (s *pipeStream) readable() bool {
	return len(s.unread.data) > 0 || s.unread.err != nil || len(s.reading) > 0
}

func (s *pipeStream) Read(p []byte) (int, error) {
	if len(s.reading) > 0 {
		s.unread, s.reading = <-s.reading, nil
	}
	n := copy(p, s.unread.data)
	s.unread.data = s.unread.data[n:]
	return n, s.unread.err
}

// Write counts bytes only when the peer has taken them. Until then, each call has to start with the same ones.
func (s *pipeStream) Write(parts [][]byte) (int, error) {
	if s.ended.Load() {
		return 0, net.ErrClosed
	}
	if s.writing == nil {
		s.writing = s.begin(s.conn.Write, bytes.Clone(parts[0]))
	}
	if len(s.writing) == 0 {
		return 0, nil
	}
	written := <-s.writing
	s.writing = nil
	return len(written.data), written.err
}

func (s *pipeStream) Wait(want interest) error {
	if want&readable != 0 && s.readable() || want&writable != 0 && (s.writing == nil || len(s.writing) > 0) {
		return nil
	}
	if want&readable != 0 && s.reading == nil {
		s.reading = s.begin(s.conn.Read, make([]byte, readBuffer))
	}
	<-s.woken
	return nil
}

func (s *pipeStream) Wake() {
	select {
	case s.woken <- struct{}{}:
	default:
	}
}

func (s *pipeStream) HangUp() {
	s.ended.Store(true)
	_ = s.conn.Close()
}

func (s *pipeStream) Close() error {
	s.HangUp()
	s.running.Wait()
	return nil
}

func (s *pipeStream) Drive() (*aio.Driver, error) { return nil, nil }
func (s *pipeStream) HungUp() bool                { return s.ended.Load() }
func (s *pipeStream) Process() int                { return 0 }
