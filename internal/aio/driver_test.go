package aio

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// timed is a channel with one deadline.
type timed struct {
	watchers int
	due      time.Time
	expired  bool
	port     Port
}

func (*timed) Hold()        {}
func (*timed) Release()     {}
func (c *timed) Port() Port { return c.port }
func (c *timed) Watch()     { c.watchers++ }
func (c *timed) Unwatch()   { c.watchers-- }

func (c *timed) Tick(now time.Time) time.Time {
	if !c.due.IsZero() && !now.Before(c.due) {
		c.due, c.expired = time.Time{}, true
	}
	return c.due
}

func newDriver(t *testing.T) *Driver {
	t.Helper()
	d, err := NewDriver(-1)
	check.NoError(t, err)
	return d
}

func TestADriverWatchesDeadlinesUntilItIsIdle(t *testing.T) {
	d := newDriver(t)
	c := &timed{due: time.Now().Add(busyTime / 2)}
	d.Hold(c)
	check.Equal(t, c.watchers, 1)
	for c.watchers > 0 {
		check.NoError(t, d.Wait())
	}
	check.That(t, c.expired, "it has slept through the deadline")
	check.Equal(t, spare.claimed, 0)
	d.Hold(c)
	check.NoError(t, d.Close())
	check.Equal(t, c.watchers, 0)
}

func TestAnUnusedChannelIsNoLongerWatched(t *testing.T) {
	var l watchList
	used, unused := new(timed), new(timed)
	l.add(unused)
	for range 2 {
		l.add(used)
		l.prune()
	}
	check.Equal(t, used.watchers, 1)
	check.Equal(t, unused.watchers, 0)
}

func TestBusyDriversKeepOnlyAddedProcessors(t *testing.T) {
	keeping := 0
	for range 8 {
		d := newDriver(t)
		t.Cleanup(func() { check.NoError(t, d.Close()) })
		d.Hold(new(timed))
		if d.hasProcessor {
			keeping++
		}
	}
	check.Equal(t, keeping, 4)
}

// flood is a descriptor that is always readable.
type flood int

func (flood) Poll()                              {}
func (flood) Flush()                             {}
func (f flood) Lend(set Epoll, data int32) error { return set.Add(int(f), unix.EPOLLIN, data) }
func (f flood) TakeBack(set Epoll)               { _ = set.Remove(int(f)) }

func TestOnlyExpectedPacketsKeepAPort(t *testing.T) {
	fd, err := unix.Eventfd(1, unix.EFD_CLOEXEC)
	check.NoError(t, err)
	defer unix.Close(fd)
	port := NewHandoff(flood(fd), flood(fd))
	d := newDriver(t)
	d.Hold(&timed{port: port})
	port.expire()
	for _, expected := range []bool{true, false} {
		d.Expect(expected)
		check.NoError(t, d.Wait())
		check.Equal(t, port.expire(), expected)
	}
	check.NoError(t, d.Close())
}
