package ublk

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// server is all queues of a device. They start and end together.
type server struct {
	serving context.Context //nolint:containedctx // a stop signal
	end     context.CancelCauseFunc
	node    node
	queues  []*queue
	log     zerolog.Logger

	mu sync.Mutex
	// released is nil until the server is open. It is closed once the server has let go of the device.
	released chan struct{}
}

func newServer(cfg Config, info devInfo) *server {
	cfg.Log = cfg.Log.Sample(&zerolog.BurstSampler{Burst: 10, Period: time.Minute}) // a dead disk fails everything
	s := &server{log: cfg.Log}
	s.serving, s.end = context.WithCancelCause(context.Background())
	for id := range queueID(info.queues) {
		s.queues = append(s.queues, &queue{
			worker: worker{Config: cfg, node: &s.node, id: id}, serving: s.serving, siblings: int(info.queues),
			slots: make([]*slot, info.depth), owed: make([]bool, info.depth),
		})
	}
	return s
}

// open readies the server for run, which must follow unless it fails.
func (s *server) open(id devID) error {
	if err := s.node.open(fmt.Sprint("/dev/ublkc", id)); err != nil {
		return err
	}
	for _, q := range s.queues {
		if err := q.open(); err != nil {
			return errors.Join(err, s.close())
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.released = make(chan struct{})
	return nil
}

// run serves on threads of that name until serving ends. It closes the device before it waits for the disk.
//
// The threads must have ended before a ring is closed. On that close, Linux 6.12 takes back the requests that
// it has delivered, but only once. It may then deliver more to a live thread, and those block the device for ever.
func (s *server) run(name string) {
	var threads sync.WaitGroup
	for _, q := range s.queues {
		threads.Go(func() {
			runOnOwnThread(func() {
				_ = sysfs.At("/proc/thread-self").Write("comm", name) // only for those who look at the threads
				s.end(q.loop())
			})
		})
	}
	<-s.serving.Done()
	for _, q := range s.queues {
		q.interrupt()
	}
	threads.Wait()
	if err := s.close(); err != nil {
		s.log.Warn().Err(err).Msg("cannot release a ublk device")
	}
	close(s.released)
	for _, q := range s.queues {
		q.drain()
	}
}

func (s *server) close() (err error) {
	for _, q := range s.queues {
		err = errors.Join(err, q.close())
	}
	return errors.Join(err, s.node.close())
}

// awaitRelease returns when a server that has ended has let go of the device. It does not wait for the disk.
func (s *server) awaitRelease() {
	s.mu.Lock()
	released := s.released
	s.mu.Unlock()
	if released != nil {
		<-released
	}
}

// progress is [queue.progress] for any queue.
func (s *server) progress() (answered, busy bool) {
	for _, q := range s.queues {
		hasAnswered, isBusy := q.progress()
		answered, busy = answered || hasAnswered, busy || isBusy
	}
	return answered, busy
}

// fail is [queue.fail] for all queues.
func (s *server) fail() {
	for _, q := range s.queues {
		q.fail()
	}
}
