//go:build !nometrics

package metrics

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/srpinit/srpinit/internal/errcode"
)

const (
	// scrapeTime bounds a scrape. It is just under Prometheus's default scrape_timeout.
	scrapeTime = 9500 * time.Millisecond
	// readTime leaves the checks of the paths their 5 s, and the answer time to be sent.
	readTime = 8 * time.Second
	// maxScrapes is our choice: how many may wait for one reading. More get an error at once.
	maxScrapes = 16
	// clientTime is our choice: how long a slow client may keep its connection busy.
	clientTime = 30 * time.Second
)

// Serve answers on /metrics until stop is called. Only one read runs at a time, and its context has a deadline.
func Serve(
	ctx context.Context, address string, read func(context.Context) State,
) (bound net.Addr, stop func(), err error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, nil, fmt.Errorf("serve metrics: %w", err)
	}
	return listener.Addr(), serveOn(ctx, listener, read), nil
}

func serveOn(ctx context.Context, listener net.Listener, read func(context.Context) State) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	c := &collector{
		turn: make(chan struct{}, 1), stopped: ctx.Done(),
		read: func() State {
			// A daemon that does not answer is then a finding, and not a failed scrape.
			limited, cancel := errcode.WithTimeout(ctx, readTime)
			defer cancel()
			return read(limited)
		},
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(c)
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		ErrorHandling: promhttp.HTTPErrorOnError, CoalesceGather: true, MaxRequestsInFlight: maxScrapes,
		Timeout: scrapeTime,
	}))
	server := &http.Server{
		Handler: mux, ReadTimeout: clientTime, WriteTimeout: clientTime, IdleTimeout: 4 * clientTime,
		MaxHeaderBytes: 16 << 10,
	}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // it ends only when closed
	return sync.OnceFunc(func() {
		_ = server.Close()
		cancel()
		serving.Wait()
		select {
		case c.turn <- struct{}{}:
		case <-time.After(scrapeTime): // a read that is stuck in the kernel must not keep the daemon from stopping
		}
	})
}

// collector reads the state for each scrape.
type collector struct {
	read    func() State
	stopped <-chan struct{}

	// turn is full while a read runs. It guards memory.
	turn   chan struct{}
	memory memory
}

// Describe sends nothing, since the series depend on the state.
func (*collector) Describe(chan<- *prometheus.Desc) {}

// Collect implements [prometheus.Collector].
func (c *collector) Collect(out chan<- prometheus.Metric) {
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-c.stopped:
		return
	}
	state := c.read()
	now := time.Now()
	c.memory.update(state, now)
	found := make(samples)
	found.addSessions(state)
	found.addSteps(state)
	found.addHost(state)
	found.addTargets(c.memory.targets, now)
	found.send(out)
}
