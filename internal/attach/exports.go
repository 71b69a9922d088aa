package attach

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/fanout"
	"github.com/srpinit/srpinit/internal/nbd"
	"github.com/srpinit/srpinit/session"
)

// Exports is the socket frontend: the disks of some sessions, as NBD exports.
type Exports struct {
	sessions []*Session
	exports  map[*session.LUN]*nbd.Export
}

// NewExports offers every disk of sessions. Only those of the first service that was named go by
// their bare numbers, so that no name leads to another disk because some target is down.
func NewExports(sessions []*Session, readOnly bool) *Exports {
	e := &Exports{sessions, make(map[*session.LUN]*nbd.Export)}
	for _, s := range sessions {
		for _, l := range s.Disks {
			info := l.Info()
			names := []string{fmt.Sprintf("%s-%d", s.service.name, info.Number)}
			if s.service.first {
				names = slices.Insert(names, 0, fmt.Sprint(info.Number))
			}
			e.exports[l] = &nbd.Export{
				Names: names, Disk: l, Size: info.Size, BlockSize: info.BlockSize, ReadOnly: readOnly || info.ReadOnly, Trim: info.Discard,
			}
		}
	}
	return e
}

// Attachments describes the sessions and their exports.
func (e *Exports) Attachments() (attachments []Attachment) {
	for _, s := range e.sessions {
		a := Attachment{
			Frontend: Socket, Address: s.Address, IOCGUID: s.Entry.IOCGUID, IDExt: s.Entry.IDExt,
			Initiator: s.Initiator.String(), Target: s.Target.String(), State: Running, QueueDepth: s.Depth(), Ours: true,
		}
		for _, l := range s.Disks {
			disk := Disk{Info: l.Info(), Export: e.exports[l].Names[0]}
			disk.ReadOnly = e.exports[l].ReadOnly
			a.Disks = append(a.Disks, disk)
		}
		attachments = append(attachments, a)
	}
	return attachments
}

// Serve serves until ctx ends or every session has, and then flushes what was written.
// It fails if any session was lost.
func (e *Exports) Serve(ctx context.Context, listener net.Listener, log zerolog.Logger) error {
	ctx, stop := context.WithCancel(ctx)
	var watchers sync.WaitGroup
	var lost atomic.Int64
	var exports []*nbd.Export
	for _, s := range e.sessions {
		for _, l := range s.Disks {
			exports = append(exports, e.exports[l])
		}
		watchers.Go(func() {
			select {
			case <-ctx.Done():
			case <-s.Done():
				if lost.Add(1) == int64(len(e.sessions)) {
					stop()
				} else {
					log.Error().Err(s.Err()).Str("address", s.Address).Msg("lost a session; its disks now fail")
				}
			}
		})
	}
	watchers.Go(func() {
		if <-ctx.Done(); lost.Load() < int64(len(e.sessions)) {
			log.Info().Msg("finishing requests, flushing and logging out; a second signal quits at once")
		}
	})
	err := nbd.Serve(ctx, listener, exports, log)
	stop()
	watchers.Wait()
	return errors.Join(append(fanout.Map(parallelHosts, e.sessions, e.flush), err)...)
}

func (e *Exports) flush(s *Session) error {
	if err := s.Err(); err != nil {
		return fmt.Errorf("%s: %w", s.Address, err)
	}
	var errs []error
	for _, l := range s.Disks {
		if !e.exports[l].Changed() {
			continue
		}
		if err := l.Sync(); err != nil {
			errs = append(errs, fmt.Errorf("flush %s: %w", s.Address, err))
		}
	}
	return errors.Join(errs...)
}
