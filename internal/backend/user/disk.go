package user

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/session"
)

// parallelDisks is our choice: how many disks of a session are asked at once.
const parallelDisks = 8

// Disk is one of a session's disks, over all the session's paths.
type Disk struct {
	*disk.Disk
	s *Session

	mu    sync.Mutex
	paths map[*path]*diskPath
}

// diskPath is a disk on one of the session's paths. The disk's lock guards all but Path.
type diskPath struct {
	*disk.Path
	io lunstat.IO
	// examined is what the last answer there has said.
	examined lunstat.Condition
	// logged is the last that the log has had.
	logged backend.DiskPath
}

func (s *Session) diskConfig() disk.Config {
	cfg := disk.Config{MaxTransfer: s.maxTransfer(), WriteThrough: s.cfg.Session.WriteThrough, Activate: true}
	if s.cfg.Service.PathPolicy == config.PathFailover {
		cfg.Policy = disk.Failover
	}
	return cfg
}

// addDisk makes a disk, and gives it every path. It does no I/O.
func (s *Session) addDisk(build func(disk.Config) *disk.Disk) *Disk {
	s.changing.Lock()
	defer s.changing.Unlock()
	d := &Disk{s: s, paths: make(map[*path]*diskPath)}
	cfg := s.diskConfig()
	cfg.NotifyFence, cfg.NotifyPath = s.noteFence, d.logChange
	d.Disk = build(cfg)
	if s.options.OnDisk != nil {
		s.options.OnDisk(d)
	}
	for _, p := range s.listPaths() {
		d.addPath(p)
	}
	if s.open.Err() != nil {
		d.Close()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.disks = append(slices.Clip(s.disks), d)
	return d
}

// CloseDisk fails a disk's I/O, and takes it from the session.
func (s *Session) CloseDisk(d *Disk) {
	s.changing.Lock()
	s.mu.Lock()
	s.disks = slices.DeleteFunc(slices.Clone(s.disks), func(other *Disk) bool { return other == d })
	s.mu.Unlock()
	s.changing.Unlock()
	d.Close()
}

// addPath offers the disk a path. The disk uses that only once it has shown the same WWID and size.
func (d *Disk) addPath(p *path) {
	d.s.mu.Lock()
	number, offered := d.s.plan.NumberOn(p.key, d.Info().Number)
	d.s.mu.Unlock()
	n := p.nexus.Load()
	if !offered || n == nil {
		return
	}
	added, err := d.AddPath(n, number)
	if err != nil {
		p.log.Warn().Err(err).Uint64("lun", d.Info().Number).Msg("a disk does without this path")
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.paths[p] = &diskPath{Path: added}
}

// on returns nil if the disk lacks a path.
func (d *Disk) on(p *path) *diskPath {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.paths[p]
}

func (d *Disk) status(p *path) disk.PathStatus {
	on := d.on(p)
	if on == nil {
		return disk.PathStatus{}
	}
	return on.Status()
}

// Info returns the disk's description.
func (d *Disk) Info() session.Info { return session.Info(d.Disk.Info()) }

// State returns the best state among the disk's paths, and its reason.
func (d *Disk) State() (session.State, error) {
	state, why := d.Disk.State()
	return session.State(state), why
}

// PathOf returns the addresses and port IDs of one of the disk's paths.
func (d *Disk) PathOf(own *disk.Path) backend.Path {
	return d.s.pathOf(own).Path
}

func (s *Session) pathOf(own *disk.Path) *path {
	paths := s.listPaths()
	return paths[slices.IndexFunc(paths, func(p *path) bool { return p.nexus.Load() == own.Nexus() })]
}

// Summary returns what the disk has said of itself.
func (d *Disk) Summary() backend.Disk {
	limits := d.Limits()
	return backend.Disk{
		Info: d.Info(), OtherWWID: d.OtherWWID(),
		Layout: backend.Layout{
			PhysicalBlockSize: limits.PhysicalBlockSize, Alignment: limits.Alignment, OptimalTransfer: limits.OptimalTransfer,
		},
	}
}

// IO returns what the disk has done on each of the session's paths.
func (d *Disk) IO() []backend.IO {
	paths := d.s.listPaths()
	counters := make([]backend.IO, len(paths))
	for i, p := range paths {
		on := d.on(p)
		if on == nil {
			continue
		}
		var recent lunstat.IO
		on.Collect(&recent)
		d.mu.Lock()
		on.io.Add(recent)
		counters[i] = backend.IO(on.io)
		d.mu.Unlock()
	}
	return counters
}

// confirmDisks makes the checks that the disks' next I/O would wait for, so that status shows their results first.
func (s *Session) confirmDisks(ctx context.Context) {
	s.resuming.RLock()
	s.changing.Lock() // the path may be one that they are just being given
	disks := s.listDisks()
	s.changing.Unlock()
	s.resuming.RUnlock()
	fanout.Map(parallelDisks, disks, func(d *Disk) error {
		return d.Confirm(ctx) // what lasts of a failure shows in the disk's condition
	})
	if s.options.Confirmed != nil {
		s.options.Confirmed()
	}
}

// logChange logs what has become of the disk on one of several paths.
func (d *Disk) logChange(own *disk.Path) {
	p := d.s.pathOf(own)
	on := d.on(p)
	if on == nil || len(d.s.listPaths()) == 1 || !p.runs() {
		return
	}
	now := describeStatus(own.Status())
	d.mu.Lock()
	defer d.mu.Unlock()
	was, log := on.logged, p.log.With().Uint64("lun", d.Info().Number).Logger()
	if now.Access == "" {
		now.Access = was.Access
	}
	on.logged = now
	switch {
	case now.Fault != "" && now.Fault != was.Fault:
		log.Warn().Str("because", now.Problem).Msg("a disk does without this path")
	case now.Access != was.Access && was.Access != "":
		log.Info().Str("from", string(was.Access)).Str("to", string(now.Access)).Msg("the ALUA state has changed")
	}
}

func (s *Session) noteFence(e disk.FenceEvent) {
	address := s.lastActive().Address
	logFence(&s.log, address, e)
	if log := s.loginLog.Load(); log != nil {
		logFence(log, address, e)
	}
}

// logFence tells the operator what a target without a barrier means for one disk.
func logFence(log *zerolog.Logger, address string, e disk.FenceEvent) {
	about := log.With().Str("address", address).Uint64("lun", e.LUN).Logger()
	switch {
	case e.Err == nil:
		about.Info().Msg("the disk is fenced; its writes work again")
	case errors.Is(e.Err, disk.ErrUnfenced):
		about.Error().Err(e.Err).Msg("the disk fails writes; " + backend.AfterUnfenced)
	default:
		about.Warn().Err(e.Err).
			Msg("the disk cannot be fenced, so its writes will fail once one is lost; " +
				"if no other host uses the disk, log in with --set recovery.lun_reset=true")
	}
}
