package daemon

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/frontend/nbd"
)

// sockets is the socket frontend. Sessions that name one path share its server.
type sockets struct {
	log zerolog.Logger

	mu      sync.Mutex
	servers map[string]*socketServer
}

type socketServer struct {
	catalog nbd.Catalog
	stop    context.CancelFunc
	running sync.WaitGroup
}

type exposedExport struct {
	owner  *sockets
	path   string
	server *socketServer
	export *nbd.Export
	last   atomic.Bool // it has stopped its server
}

func (f *sockets) expose(ctx context.Context, k *kept, d *disk, _ bool) (exposure, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	path := k.record.Socket
	s := f.servers[path]
	if s == nil {
		listener, err := attach.Listen(ctx, path)
		if err != nil {
			return nil, err
		}
		s = new(socketServer)
		ctx, s.stop = context.WithCancel(context.WithoutCancel(ctx))
		s.running.Go(func() {
			if err := nbd.Serve(ctx, listener, &s.catalog, f.log); err != nil {
				f.log.Error().Err(err).Str("socket", path).Msg("the socket takes no more clients")
			}
		})
		f.servers[path] = s
	}
	s.catalog.Add(d.export)
	return &exposedExport{owner: f, path: path, server: s, export: d.export}, nil
}

func (e *exposedExport) describe(d *attach.Disk) { d.Export = e.export.Names[0] }
func (e *exposedExport) inUse() bool             { return e.export.InUse() }

func (e *exposedExport) remove() error {
	e.leave()
	return nil
}

func (e *exposedExport) leave() {
	e.owner.mu.Lock()
	defer e.owner.mu.Unlock()
	if e.server.catalog.Remove(e.export) == 0 && e.owner.servers[e.path] == e.server {
		e.last.Store(true)
		e.server.stop()
		delete(e.owner.servers, e.path)
	}
}

func (e *exposedExport) wait() {
	if e.last.Load() {
		e.server.running.Wait()
	}
}
