//go:build !nometrics

package metrics

import (
	"context"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// pipes is a listener in memory, so that it works with a simulated clock.
type pipes chan net.Conn

func (p pipes) Accept() (net.Conn, error) {
	conn, open := <-p
	if !open {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (p pipes) Close() error { close(p); return nil }

func (pipes) Addr() net.Addr { return &net.UnixAddr{} }

func (p pipes) dial(context.Context, string, string) (net.Conn, error) {
	near, far := net.Pipe()
	p <- far
	return near, nil
}

// server serves the states that a test gives it.
type server struct {
	t      *testing.T
	client http.Client
	state  atomic.Pointer[State]
	stop   func()
}

func serve(t *testing.T) (s *server) {
	s = serveFrom(t, func(context.Context) State { return *s.state.Load() })
	return s
}

func serveFrom(t *testing.T, read func(context.Context) State) *server {
	listener := make(pipes)
	s := &server{t: t, stop: serveOn(t.Context(), listener, read)}
	s.client.Transport = &http.Transport{DialContext: listener.dial, DisableKeepAlives: true}
	t.Cleanup(s.stop)
	return s
}

func (s *server) get() (status int, text string) {
	response, err := s.client.Get("http://localhost/metrics")
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body) // the test finds what is missing
	return response.StatusCode, string(body)
}

func (s *server) scrape(state State) string {
	s.t.Helper()
	s.state.Store(&state)
	status, text := s.get()
	check.That(s.t, status == http.StatusOK, "status %d: %s", status, text)
	return text
}
