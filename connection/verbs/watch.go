//go:build verbs

package verbs

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/connection/verbs/internal/rdma"
)

// removalPoll is our choice: how often links look for a removal that sends no event.
const removalPoll = time.Second

// watchers has one for each adapter that has a link. librdmacm opens an adapter once for the whole process.
var watchers = struct {
	sync.Mutex
	byDevice map[rdma.Device]*watcher
}{byDevice: make(map[rdma.Device]*watcher)}

// watcher has an adapter's links check their ports after each of its events. What an event says may be outdated.
type watcher struct {
	device  rdma.Device
	events  *rdma.Events
	running sync.WaitGroup

	mu    sync.Mutex
	links map[*link]struct{}
	gone  bool
}

// watch watches l's adapter until stop is called, which must be done before l's ID is closed.
func watch(l *link) (stop func(), err error) {
	watchers.Lock()
	defer watchers.Unlock()
	device := l.port.Device
	w := watchers.byDevice[device]
	if w == nil {
		w = &watcher{device: device, links: make(map[*link]struct{})}
		w.events, err = device.Events()
		if err != nil {
			return nil, err
		}
		watchers.byDevice[device] = w
		w.running.Go(w.run)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.links[l] = struct{}{}
	if w.gone {
		l.Abort(errRemoved)
	}
	return func() { w.remove(l) }, nil
}

func (w *watcher) remove(l *link) {
	watchers.Lock()
	defer watchers.Unlock()
	w.mu.Lock()
	delete(w.links, l)
	last := len(w.links) == 0
	w.mu.Unlock()
	if last {
		delete(watchers.byDevice, l.port.Device)
		_ = w.events.Close() // nothing is written through it
		w.running.Wait()
	}
}

// run ends when the adapter has gone, or has no link left.
func (w *watcher) run() {
	for {
		w.events.SetDeadline(time.Now().Add(removalPoll))
		err := w.events.Next()
		gone := err != nil && !errors.Is(err, rdma.ErrWoken) || w.device.IsLeaving()
		w.mu.Lock()
		links := slices.Collect(maps.Keys(w.links))
		w.gone = gone
		w.mu.Unlock()
		for _, l := range links {
			if gone {
				l.Abort(errRemoved)
			} else if err == nil {
				l.checkPort()
			}
		}
		if gone {
			return
		}
	}
}
