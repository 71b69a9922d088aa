//go:build !nometrics

package metrics

import (
	"io"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// server serves the states that a test gives it, on loopback.
type server struct {
	t     *testing.T
	url   string
	state atomic.Pointer[State]
}

func serve(t *testing.T) *server {
	t.Helper()
	s := &server{t: t}
	bound, stop, err := Serve(t.Context(), "127.0.0.1:0", func() State { return *s.state.Load() })
	check.NoError(t, err)
	t.Cleanup(stop)
	s.url = "http://" + bound.String() + "/metrics"
	return s
}

func (s *server) scrape(state State) string {
	s.t.Helper()
	s.state.Store(&state)
	response, err := http.Get(s.url)
	check.NoError(s.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	check.NoError(s.t, err)
	check.That(s.t, response.StatusCode == http.StatusOK, "%s: %s", response.Status, text)
	return string(text)
}
