package bench

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/aio"
)

// starter starts the operations of all lanes on one goroutine, which also runs the transport, as ublk's thread does.
// It is for a machine with one processor, where each sleep in Go's poller costs several switches of threads.
type starter struct {
	driver  *aio.Driver
	ready   chan *lane // has room for all
	closing atomic.Bool
	running sync.WaitGroup
	err     error // the first of the driver's
}

func newStarter(lanes int) (*starter, error) {
	driver, err := aio.NewDriver(-1)
	if err != nil {
		return nil, err
	}
	s := &starter{driver: driver, ready: make(chan *lane, lanes)}
	s.running.Go(s.run)
	return s, nil
}

// add has a lane's next operation started. It does not block.
func (s *starter) add(l *lane) {
	s.ready <- l
	s.driver.Wake()
}

func (s *starter) run() {
	for !s.closing.Load() {
		for range len(s.ready) {
			l := <-s.ready
			l.request.Driver = s.driver
			l.next(time.Since(l.start))
		}
		s.err = cmp.Or(s.err, s.driver.Wait())
	}
}

// close must follow the end of all lanes.
func (s *starter) close() error {
	s.closing.Store(true)
	s.driver.Wake()
	s.running.Wait()
	return cmp.Or(s.err, s.driver.Close())
}
