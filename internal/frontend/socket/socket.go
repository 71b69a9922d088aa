// Package socket offers the disks of userspace sessions as NBD exports on a Unix socket.
package socket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/frontend/nbd"
	"github.com/srpinit/srpinit/internal/linux/unixsock"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/session"
)

// NewExport offers one of a session's disks.
func NewExport(s *user.Session, l *user.Disk, readOnly bool) *nbd.Export {
	info := l.Info()
	e := &nbd.Export{
		Names: s.Nexus().ExportNames(info.Number), Disk: l, Size: info.Size, BlockSize: info.BlockSize,
		ReadOnly: readOnly, Trim: info.Discard,
		MoreNames: func() []string { return s.Nexus().JoinedExportNames(info.Number) },
	}
	e.Protect(info.ReadOnly)
	return e
}

// Listen makes the socket of the socket frontend.
func Listen(ctx context.Context, path string) (*unixsock.Listener, error) {
	listener, err := unixsock.Listen(ctx, path)
	if errors.Is(err, unixsock.ErrPath) {
		return nil, errcode.Wrap(errcode.BadInput, err, "Name another path with --socket.")
	}
	return listener, err
}

// Exports is the socket frontend in the foreground: the disks of some sessions, as NBD exports.
type Exports struct {
	sessions []*user.Session
	socket   string
	catalog  nbd.Catalog
	exports  map[*user.Disk]*nbd.Export
}

// NewExports offers every disk of sessions.
func NewExports(sessions []*user.Session, socket string, readOnly bool) *Exports {
	e := &Exports{sessions: sessions, socket: socket, exports: make(map[*user.Disk]*nbd.Export)}
	for _, s := range sessions {
		for _, l := range s.Disks {
			e.exports[l] = NewExport(s, l, readOnly)
			e.catalog.Add(e.exports[l])
		}
	}
	return e
}

// Attachments describes the sessions and their exports.
func (e *Exports) Attachments() (attachments []backend.Attachment) {
	for _, s := range e.sessions {
		a := s.Attachment()
		a.Frontend, a.Socket = backend.Socket, e.socket
		for _, l := range s.Disks {
			disk := l.Summary()
			disk.Export, disk.ReadOnly = e.exports[l].Names[0], !e.exports[l].Writable()
			a.Disks = append(a.Disks, disk)
		}
		attachments = append(attachments, a)
	}
	return attachments
}

// outageGrace is our choice: how long a process that is told to stop waits for a lost path.
const outageGrace = 5 * time.Second

// Serve serves until ctx ends or every session has, and then flushes what was written.
// It fails if any session was lost.
func (e *Exports) Serve(ctx context.Context, listener net.Listener, log zerolog.Logger) error {
	ctx, stop := context.WithCancel(ctx)
	finished, finish := context.WithCancel(context.WithoutCancel(ctx))
	var watchers sync.WaitGroup
	defer watchers.Wait()
	defer finish()
	var lost atomic.Int64
	for _, s := range e.sessions {
		watchers.Go(func() {
			select {
			case <-ctx.Done():
				closeIfDown(finished, s)
			case <-s.Done():
				if lost.Add(1) == int64(len(e.sessions)) {
					stop()
				} else {
					log.Error().Err(s.Err()).Stringer("service", s.Nexus()).Msg("lost a session; its disks now fail")
				}
			}
		})
	}
	watchers.Go(func() {
		<-ctx.Done()
		if lost.Load() < int64(len(e.sessions)) {
			log.Info().Msg("finishing requests, flushing and logging out; a second signal quits at once")
		}
	})
	err := nbd.Serve(ctx, listener, &e.catalog, log)
	stop()
	return errors.Join(append(fanout.Map(resolve.ParallelHosts, e.sessions, e.flush), err)...)
}

// closeIfDown closes s once it has no path, so that an outage cannot hold a shutdown up.
func closeIfDown(ctx context.Context, s *user.Session) {
	for tick := time.Tick(outageGrace); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		if state, _ := s.State(); state != session.Running {
			_ = s.Close() // the flush reports it
			return
		}
	}
}

func (e *Exports) flush(s *user.Session) error {
	address := s.Attachment().Address
	if err := s.Err(); err != nil {
		return fmt.Errorf("%s: %w", address, err)
	}
	var errs []error
	for _, l := range s.Disks {
		if !e.exports[l].Changed() {
			continue
		}
		if err := l.Sync(); err != nil {
			errs = append(errs, fmt.Errorf("flush %s: %w", address, err))
		}
	}
	return errors.Join(errs...)
}
