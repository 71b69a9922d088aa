package session

import (
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// started is a request that no goroutine waits for. A write holds its unit's rmwLock for reading.
type started struct {
	request
	caller *aio.Request
}

// Start serves srpinit's own frontends, and is not part of the library. It sends one READ or WRITE, if that takes no wait.
// Anything but a flawless success goes on as a blocking call does, so there is one set of rules for trouble.
func (l *LUN) Start(caller *aio.Request) bool {
	d, ok := l.oneCommand(caller)
	if !ok || l.Err() != nil || caller.Write && !l.rmwLock.TryRLock() {
		return false
	}
	r := started{l.request(d, caller.Data, caller.Offset), caller}
	if l.s.start(&r) {
		return true
	}
	r.unlock()
	return false
}

// oneCommand reports whether a single command does what ReadAt or WriteAt would.
func (l *LUN) oneCommand(r *aio.Request) (direction, bool) {
	known, n := l.known.Load(), int64(len(r.Data))
	info := &known.info
	within := r.Offset >= 0 && n <= info.Size-r.Offset
	aligned := (r.Offset|n)&int64(info.BlockSize-1) == 0 // a usable disk's block size is a power of two
	fits := n > 0 && n <= int64(info.MaxTransfer) && within && aligned
	switch {
	case !r.Write:
		return read, fits
	case l.s.cfg.WriteThrough:
		return writeFUA, fits && !info.ReadOnly && known.mode.FUA
	}
	return write, fits && !info.ReadOnly
}

// start never overtakes a caller that waits for room. It sends under the lock, because after that the command may end at any time.
func (s *Session) start(r *started) bool {
	c := s.newCommand(&r.request)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting > 0 || !s.hasRoomLocked() || !r.disk.confirmed() || r.refusal() != nil ||
		s.describe(c, r.data) != nil {
		s.spare.Put(c)
		return false
	}
	s.occupyLocked(c)
	c.started = *r
	if driver := r.caller.Driver; driver != nil {
		s.conn.Drive(driver)
	}
	var immediate []byte
	c.iu, immediate = c.encode(c.iu[:0], r.data)
	if err := s.conn.Send(c.iu, immediate); err != nil {
		s.loseLocked(s.conn, err)
	}
	return true
}

func (r *started) unlock() {
	if r.out {
		r.disk.rmwLock.RUnlock()
	}
}

// succeeded reports whether a blocking call would return at once with success.
func (r *started) succeeded(o *outcome) bool {
	return r.caller != nil && o.err == nil && o.status == scsi.Good && !o.overrun && o.moved == len(r.data) && r.disk.confirmed()
}

// detach recycles a started command that has ended.
func (c *command) detach() started {
	r := c.started
	c.started, c.conn = started{}, nil
	r.disk.s.spare.Put(c)
	return r
}

// succeed must be called without the session's lock, as the caller may start its next request.
func (c *command) succeed() {
	r := c.detach()
	if r.cached {
		r.disk.cache.written.Add(1)
	}
	r.unlock()
	r.caller.Done(nil)
}

// handBack leaves the rest of a started request to a goroutine of its caller's.
func (c *command) handBack(o outcome) {
	o.conn = c.conn
	r := c.detach()
	r.first = &o
	r.caller.Done(func() error {
		defer r.unlock()
		return r.disk.wrap(r.disk.move(&r.request))
	})
}
