package daemon

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/frontend/nbd"
	"github.com/srpinit/srpinit/internal/frontend/socket"
	"github.com/srpinit/srpinit/internal/linux/unixsock"
)

// socketFrontend presents disks as NBD exports on unix sockets. Sessions that name one socket share its server.
type socketFrontend struct {
	log zerolog.Logger

	mu      sync.Mutex
	servers map[string]*socketServer // by the socket's path
}

func newSocketFrontend(log zerolog.Logger) *socketFrontend {
	return &socketFrontend{log: log, servers: make(map[string]*socketServer)}
}

// socketServer serves one socket, for as long as that has exports.
type socketServer struct {
	path     string
	listener *unixsock.Listener
	catalog  nbd.Catalog
	stop     context.CancelFunc
	running  sync.WaitGroup
}

func (f *socketFrontend) export(ctx context.Context, m *managedSession, d *disk, _ presentation) pendingExport {
	return func() (export, error) { return f.add(ctx, m, d) }
}

func (f *socketFrontend) add(ctx context.Context, m *managedSession, d *disk) (export, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	server, err := f.serverLocked(ctx, m.record.Socket)
	if err != nil {
		return nil, err
	}
	server.catalog.Add(d.nbdExport)
	return &socketExport{frontend: f, server: server, nbdExport: d.nbdExport}, nil
}

// serverLocked returns the server of a socket, and starts it if need be. The server outlives ctx.
func (f *socketFrontend) serverLocked(ctx context.Context, path string) (*socketServer, error) {
	if s := f.servers[path]; s != nil {
		return s, f.restore(ctx, s)
	}
	listener, err := socket.Listen(ctx, path)
	if err != nil {
		return nil, err
	}
	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	s := &socketServer{path: path, listener: listener, stop: stop}
	s.running.Go(func() {
		if err := nbd.Serve(serving, listener, &s.catalog, f.log); err != nil {
			f.log.Error().Err(err).Str("socket", path).Msg("the socket takes no more clients")
		}
	})
	f.servers[path] = s
	return s, nil
}

// restore makes a server's socket again if that has been deleted. Its clients stay connected.
func (f *socketFrontend) restore(ctx context.Context, s *socketServer) error {
	made, err := s.listener.Restore(ctx)
	if err != nil {
		err = fmt.Errorf("make the socket again: %w", err)
		return errcode.Wrap(errcode.Failed, err, "Free that path, or make its directory, and run the command again.")
	}
	if made {
		f.log.Info().Str("socket", s.path).Msg("made the socket again")
	}
	return nil
}

// socketExport is one export of a socket.
type socketExport struct {
	frontend  *socketFrontend
	server    *socketServer
	nbdExport *nbd.Export
	wasLast   atomic.Bool // it has stopped its server
}

func (e *socketExport) describe(d *backend.Disk) error {
	d.Export = e.nbdExport.Names[0]
	return e.server.listener.Check()
}

func (e *socketExport) restore(ctx context.Context) error { return e.frontend.restore(ctx, e.server) }

func (e *socketExport) inUse() bool { return e.nbdExport.InUse() }

// handOff disconnects the export's clients, and stops the server if no export is left.
func (e *socketExport) handOff() {
	f := e.frontend
	f.mu.Lock()
	defer f.mu.Unlock()
	left := e.server.catalog.Remove(e.nbdExport)
	if left == 0 && f.servers[e.server.path] == e.server {
		e.wasLast.Store(true)
		e.server.stop()
		delete(f.servers, e.server.path)
	}
}

// remove is the same as handOff, since nothing of a socket's export outlives the process.
func (e *socketExport) remove() error {
	e.handOff()
	return nil
}

func (e *socketExport) wait() {
	if e.wasLast.Load() {
		e.server.running.Wait()
	}
}
