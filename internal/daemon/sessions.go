package daemon

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/driver"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/login"
)

// registry is the service's sessions.
type registry struct {
	dir       rundir.Dir
	machine   attach.Machine
	settings  []string // the service's own, which a login's override
	frontends map[attach.Frontend]frontend

	mu       sync.Mutex
	sessions []*kept
	names    map[string]naming          // by path, for sessions and for logins in progress
	stranded map[string]strandedSession // by path
	// unreadable says why some records could not be read at the start.
	unreadable error
	busy       map[string]chan struct{} // by key; closed when the operation on that service has ended
}

// naming is the export names that a session has on its socket.
type naming struct {
	socket, name string
	first        bool
}

// host returns this machine with a client's tunables.
func (r *registry) host(settings []string, log io.Writer) (*attach.Host, config.Config, error) {
	cfg, err := config.Load(config.Sources{Set: slices.Concat(r.settings, settings, []string{"rules="})}) // a request has its own
	if err != nil {
		return nil, cfg, errcode.Wrap(errcode.BadInput, err, "")
	}
	m := r.machine
	if log != nil {
		m.Log = zerolog.New(log).Level(cfg.LogLevel).With().Timestamp().Logger()
	}
	h, err := attach.NewHost(attach.Recovering(cfg), m)
	return h, cfg, err
}

func (r *registry) list() []*kept {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.sessions)
}

func (r *registry) find(match func(*kept) bool) *kept {
	for _, k := range r.list() {
		if match(k) {
			return k
		}
	}
	return nil
}

// exclude waits for other operations on one service.
func (r *registry) exclude(ctx context.Context, key string) (done func(), err error) {
	for {
		r.mu.Lock()
		other, mine := r.busy[key], make(chan struct{})
		if other == nil {
			r.busy[key] = mine
		}
		r.mu.Unlock()
		if other == nil {
			return func() {
				r.mu.Lock()
				defer r.mu.Unlock()
				delete(r.busy, key)
				close(mine)
			}, nil
		}
		select {
		case <-other:
		case <-ctx.Done():
			return nil, errcode.Wrap(errcode.TimedOut, fmt.Errorf("wait for another command on this session: %w", context.Cause(ctx)), "`srpinit status` shows whether its path is down.")
		}
	}
}

// prepare reserves a path, the first that is free unless the record has one. A new
// service gives up the export names that another has, for good, so that none ever changes its disk.
func (r *registry) prepare(rec api.Record, s *attach.Service, cfg config.Config) *kept {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, other := range r.names {
		if rec.Name != "" || rec.Socket == "" || other.socket != rec.Socket {
			continue
		}
		if s.First = s.First && !other.first; other.name == s.Name {
			s.Name = s.Key()
		}
	}
	for n := 0; rec.Name == ""; n++ {
		if name := fmt.Sprint("srp", n); r.names[name] == (naming{}) && !r.dir.HasRecord(name) { // not even that of a record which we cannot read
			rec.Name = name
		}
	}
	r.names[rec.Name], rec.Nexus, rec.Disks = naming{rec.Socket, s.Name, s.First}, nil, nil
	return &kept{
		dir: r.dir, cfg: cfg, record: rec, frontend: r.frontends[attach.Frontend(rec.Frontend)],
		pool: bufpool.NewBounded(cfg.Service.Buffers), log: r.machine.Log.With().Str("path", rec.Name).Logger(),
	}
}

func (r *registry) admit(k *kept) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sessions = append(r.sessions, k)
}

func (r *registry) drop(k *kept) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.names, k.record.Name)
	r.sessions = slices.DeleteFunc(r.sessions, func(other *kept) bool { return other == k })
}

// outcome is an attachment, and what is missing from it.
type outcome struct {
	attach.Attachment
	gaps []error
}

func (r *registry) attach(ctx context.Context, req *api.Request, log io.Writer) (attached []attach.Attachment, failures []error) {
	h, cfg, err := r.host(req.Settings, log)
	if err != nil {
		return nil, []error{err}
	}
	defer h.Close()
	how := convert.DecodeAttachOptions(req.AttachOptions)
	if f := how.Frontend; f != attach.Auto && r.frontends[f] == nil {
		return nil, []error{fmt.Errorf("the running service has no frontend %q", how.Frontend)}
	}
	chosen := sync.OnceValues(func() (attach.Frontend, error) { return driver.Load(ctx, how.Frontend, r.machine.Log) })
	services, failures := h.Plan(ctx, req.Targets, convert.DecodeOptions(req.Options))
	outcomes, err := login.Each(ctx, cfg.Retry, services, func(ctx context.Context, s *attach.Service) (outcome, error) {
		done, err := r.exclude(ctx, s.Key())
		if err != nil {
			return outcome{}, err
		}
		defer done()
		if err := r.retryTakeOver(ctx, s.Key()); err != nil {
			return outcome{}, err
		}
		if k := r.find(func(k *kept) bool { return k.Service().Key() == s.Key() }); k != nil {
			return k.reuse(ctx, s, how)
		}
		frontend, err := chosen()
		if err != nil {
			return outcome{}, err
		}
		return r.open(ctx, h, s, r.prepare(api.Record{
			Version: api.RecordVersion, Token: rand.Text()[:10], Frontend: string(frontend), Socket: how.Socket,
			ReadOnly: how.ReadOnly, Settings: lasting(slices.Concat(r.settings, req.Settings)),
		}, s, cfg))
	})
	failures = append(failures, errcode.Split(err)...)
	for _, o := range outcomes {
		attached, failures = append(attached, o.Attachment), append(failures, o.gaps...)
	}
	return attached, failures
}

// lasting leaves out the choice of a local port, which the paths have and a takeover must not depend on.
func lasting(settings []string) []string {
	return slices.DeleteFunc(settings, func(s string) bool { return strings.HasPrefix(s, "via=") })
}

func (r *registry) open(ctx context.Context, h *attach.Host, s *attach.Service, k *kept) (o outcome, err error) {
	opened, err := h.Open(ctx, s, k.keeping())
	if err != nil {
		r.drop(k)
		return o, err
	}
	k.change(func() { k.Session = opened })
	if o.gaps = k.add(ctx, opened.Disks, false); len(k.list()) == 0 {
		defer r.drop(k)
		return o, errors.Join(o.gaps[0], k.remove())
	}
	r.admit(k)
	k.log.Info().Stringer("service", s).Msg("logged in")
	return outcome{k.attachment(), append(o.gaps, opened.Missing...)}, nil
}

// reuse serves a login to what is already attached. It may name further addresses and LUNs,
// which the session keeps only if the login gets a disk.
func (k *kept) reuse(ctx context.Context, s *attach.Service, w attach.Wish) (o outcome, err error) {
	if w.Exclusive {
		return o, attach.ErrAttached
	} else if r := k.record; w.Frontend != attach.Auto && r.Frontend != string(w.Frontend) || r.Socket != w.Socket || w.ReadOnly && !r.ReadOnly {
		return o, errcode.Wrap(errcode.InUse, fmt.Errorf("it is already attached as %s, with another frontend or socket, or for writing", r.Name),
			"Log "+r.Name+" out first, or log in as another initiator with --initiator-ext HEX.")
	}
	before, wider := k.Service(), k.Service()
	wider.Merge(s)
	if len(before.LUNs) > 0 && !slices.Equal(before.LUNs, wider.LUNs) {
		o.gaps = k.extend(ctx, s)
	}
	disks := k.disksAt(s.LUNs)
	gap := attach.CheckLUNs(s.LUNs, disks, func(d attach.Disk) uint64 { return d.Number }, before.Attachment().Initiator)
	if len(disks) == 0 {
		return o, cmp.Or(errors.Join(o.gaps...), gap)
	}
	if err := k.widen(s); err != nil {
		return o, err
	}
	o.Attachment = k.attachment()
	o.Disks, o.Reused = disks, true
	o.gaps = append(o.gaps, gap)
	return o, nil
}

// disksAt describes the disks at some LUNs, or all disks if luns is empty.
func (k *kept) disksAt(luns []uint64) []attach.Disk {
	return slices.DeleteFunc(k.attachment().Disks, func(d attach.Disk) bool {
		return len(luns) > 0 && !slices.Contains(luns, d.Number)
	})
}

// with runs f on one session, while no other operation does.
func (r *registry) with(ctx context.Context, path string, f func(*kept) []error) []error {
	if err := r.withStranded(ctx, path, func(rec *api.Record) error { return r.retryTakeOver(ctx, convert.DecodeNexus(rec.Nexus).Key()) }); err != nil {
		return []error{err}
	}
	named := func(k *kept) bool { return k.record.Name == path }
	k := r.find(named)
	if k != nil {
		done, err := r.exclude(ctx, k.Service().Key())
		if err != nil {
			return []error{err}
		}
		defer done()
	}
	if k == nil || r.find(named) != k {
		return []error{errcode.Wrap(errcode.NotFound, fmt.Errorf("%.64s is not attached", path), "`srpinit status` shows what is.")}
	}
	return f(k)
}

func (r *registry) logout(ctx context.Context, path string, force bool) []error {
	if force && r.strandedSocket(path) != nil {
		return []error{r.withStranded(ctx, path, r.giveUp)}
	}
	if k := r.find(func(k *kept) bool { return k.record.Name == path }); k != nil && force {
		_ = k.Close() // first, to free an operation that waits for the path; remove reports the result
	}
	return r.with(ctx, path, func(k *kept) []error {
		if !force {
			if err := k.flush(ctx); err != nil {
				return []error{err}
			}
		}
		defer r.drop(k)
		k.log.Info().Bool("forced", force).Msg("logging out")
		return []error{k.remove()}
	})
}
