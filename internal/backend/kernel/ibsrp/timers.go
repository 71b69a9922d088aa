package ibsrp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"sync"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// The timers, as sysfs and the module name them.
const (
	reconnectDelay = "reconnect_delay"
	fastIOFail     = "fast_io_fail_tmo"
	devLoss        = "dev_loss_tmo"
)

// timersByName returns the fields of t.
func timersByName(t *config.Timers) map[string]*config.Timer {
	return map[string]*config.Timer{reconnectDelay: &t.ReconnectDelay, fastIOFail: &t.FastIOFail, devLoss: &t.DevLoss}
}

// Tune sets the timers of our sessions for the way in which their disks are used now.
// It follows every login, logout, rescan and mount.
func (d Driver) Tune(ctx context.Context) error {
	return d.tune(ctx, func(Session) bool { return true })
}

func (d Driver) tune(ctx context.Context, wanted func(Session) bool) error {
	lock, err := d.lock(ctx, recordsLock)
	if err != nil {
		return err
	}
	defer lock.Close()
	sessions, err := d.sessions(wanted)
	routes := sync.OnceValue(d.routes)
	for _, s := range sessions {
		if !s.Ours() || s.pending {
			continue
		}
		failure := d.tuneSession(s, d.canFailOver(s, routes))
		if failure == nil {
			continue
		}
		if now, ok := d.readSession(s.Name); ok && now.inode == s.inode { // or it is being logged out
			err = errors.Join(err, fmt.Errorf("set the timers of %s: %w", s.Name, failure))
		}
	}
	return err
}

// routes returns the local port and the destination behind each device.
// A second session on one cable is no second path.
func (d Driver) routes() map[string]string {
	routes := make(map[string]string)
	sessions, _ := d.Sessions() // one that cannot be read is not counted on
	for _, s := range sessions {
		disks, _ := d.Disks(s)
		for _, disk := range disks {
			routes[disk.Device] = s.Port.String() + " " + s.Address()
		}
	}
	return routes
}

// CanFailOver reports whether dm-multipath would take the I/O of s to another path.
// One disk that is in use, and has no such map, is reason enough to wait instead.
func (d Driver) CanFailOver(s Session) bool { return d.canFailOver(s, sync.OnceValue(d.routes)) }

func (d Driver) canFailOver(s Session, routes func() map[string]string) (can bool) {
	disks, _ := d.Disks(s)
	var alone []Disk
	for _, disk := range disks {
		m, mapped := multipath.MapOn(d.Block(disk.Device))
		isAnother := func(path string) bool { // a map lists a path for a moment after it has gone
			return routes()[path] != routes()[disk.Device] && d.Block(path).Sysfs().Has("")
		}
		if mapped && slices.ContainsFunc(m.Paths(), isAnother) {
			can = true
		} else {
			alone = append(alone, disk)
		}
	}
	return can && !slices.ContainsFunc(alone, func(disk Disk) bool { return d.Block(disk.Device).Used() })
}

// tuneSession sets the timers of one session, even if the record cannot be changed.
func (d Driver) tuneSession(s Session, failOver bool) error {
	found, err := d.Timers(s)
	if err != nil {
		return err
	}
	before := *s.record
	s.record.adoptChanges(found)
	want := s.StatedTimers().For(failOver)
	if want != found { // if this process dies halfway, the next must not take its steps for an administrator's
		s.record.Applied = nil
		err = d.save(s)
		before = *s.record
	}
	if failure := d.setTimers(s, want); failure != nil {
		return failure
	}
	s.record.Applied = &want
	if !s.lost {
		s.record.Hastened = 0
	}
	s.record.Disks = d.knownDisks(s)
	err = errors.Join(err, d.setCommandTimeouts(s, Wait(want)))
	if !reflect.DeepEqual(before, *s.record) {
		err = errors.Join(err, d.save(s))
	}
	return err
}

// Timers returns the timers that a session has now.
func (d Driver) Timers(s Session) (t config.Timers, err error) {
	remote := d.remote(s)
	for name, timer := range timersByName(&t) {
		*timer = sysfs.Parse(remote, name, func(text string) (config.Timer, error) {
			if text == config.TimerOff.String() {
				return config.TimerOff, nil
			}
			seconds, err := strconv.Atoi(text)
			return config.Timer(seconds), err
		})
	}
	return t, remote.Err
}

func (d Driver) setTimers(s Session, t config.Timers) error {
	// The kernel checks all three at each write. With a reconnect delay and no loss timer, it takes any fast one.
	for _, step := range []struct {
		name  string
		value config.Timer
	}{
		{reconnectDelay, max(t.ReconnectDelay, 1)},
		{devLoss, config.TimerOff},
		{fastIOFail, t.FastIOFail},
		{devLoss, t.DevLoss},
		{reconnectDelay, t.ReconnectDelay},
	} {
		if now, _ := d.Timers(s); now == t {
			break
		}
		if err := d.remote(s).Write(step.name, step.value.String()); err != nil {
			return err
		}
	}
	return nil
}

// Wait returns how long t lets I/O wait for a lost path.
func Wait(t config.Timers) config.Timer {
	if t.FastIOFail != config.TimerOff {
		return t.FastIOFail
	}
	return max(t.DevLoss, 0) // with both off, the first reconnect that fails ends the wait
}

// noticeTime is our choice: the seconds that the kernel gets to notice the loss of a path.
const noticeTime = 60

// setCommandTimeouts lets each command outlast the wait for a path. Its timer keeps running while the path
// is down, and when it fires, the kernel's error handling fails the I/O whatever the transport's timers say.
func (d Driver) setCommandTimeouts(s Session, wait config.Timer) (err error) {
	const shortest = 30 // the least that the kernel's own timeout is
	originals := make(map[uint64]int)
	numbers, dirs := d.units(s)
	for _, n := range numbers {
		unit := dirs[n]
		now := int(unit.Number("timeout"))
		if unit.Err != nil { // the unit is coming or going
			continue
		}
		own, raised := s.record.Timeouts[n]
		if !raised {
			own = now
		}
		want := own
		if wait >= shortest {
			want = max(own, now, int(wait)+noticeTime)
		}
		if want != own {
			originals[n] = own
		}
		if want != now {
			err = errors.Join(err, unit.Write("timeout", strconv.Itoa(want)))
		}
	}
	if !maps.Equal(originals, s.record.Timeouts) {
		s.record.Timeouts = originals
	}
	return err
}

// Retime changes those timers of a session of ours that t states. [Driver.Tune] applies them.
func (d Driver) Retime(ctx context.Context, s Session, t config.Timers) error {
	if s.record.Timers.With(t) == s.record.Timers {
		return nil
	}
	return d.update(ctx, s, func(r *record) { r.Timers = r.Timers.With(t) })
}
