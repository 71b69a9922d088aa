package attach

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/nbd"
	"github.com/srpinit/srpinit/session"
)

// Exports is the socket frontend: the disks of some sessions, as NBD exports.
type Exports struct {
	sessions []*Session
	readOnly bool
	numbers  map[uint64]int // how many disks have each LUN number
}

// NewExports offers every disk of sessions.
func NewExports(sessions []*Session, readOnly bool) *Exports {
	e := &Exports{sessions, readOnly, make(map[uint64]int)}
	for _, s := range sessions {
		for _, l := range s.Disks {
			e.numbers[l.Info().Number]++
		}
	}
	return e
}

// Export describes one disk. Its name is its number, unless another disk has that number too.
// IOC_GUID-ID_EXT-NUMBER always selects it.
func (e *Exports) Export(s *Session, l *session.LUN) nbd.Export {
	info := l.Info()
	names := []string{fmt.Sprint(info.Number), fmt.Sprintf("%v-%v-%d", s.Entry.IOCGUID, s.Entry.IDExt, info.Number)}
	if e.numbers[info.Number] > 1 {
		names = names[1:]
	}
	return nbd.Export{Names: names, Disk: l, Size: info.Size, BlockSize: info.BlockSize, ReadOnly: e.readOnly || info.ReadOnly, Trim: info.Discard}
}

// Serve serves until ctx ends or every session has, and then flushes what it can.
// It fails if any session was lost.
func (e *Exports) Serve(ctx context.Context, listener net.Listener, log zerolog.Logger) error {
	ctx, stop := context.WithCancel(ctx)
	var watchers sync.WaitGroup
	var lost atomic.Int64
	var exports []nbd.Export
	for _, s := range e.sessions {
		for _, l := range s.Disks {
			exports = append(exports, e.Export(s, l))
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
	err := nbd.Serve(ctx, listener, exports, log)
	stop()
	watchers.Wait()
	return errors.Join(append(concurrently(e.sessions, e.flush), err)...)
}

func (e *Exports) flush(s *Session) error {
	if err := s.Err(); err != nil {
		return fmt.Errorf("%s: %w", s.Address, err)
	}
	var errs []error
	for _, l := range s.Disks {
		if e.Export(s, l).ReadOnly {
			continue
		}
		if err := l.Sync(); err != nil {
			errs = append(errs, fmt.Errorf("flush %s: %w", s.Address, err))
		}
	}
	return errors.Join(errs...)
}
