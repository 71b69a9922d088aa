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

// Start sends one READ or WRITE if that needs no wait, and reports whether it did. Any outcome but plain success
// continues in the code of the blocking calls. It is for srpinit's own frontends, and is not part of the library.
func (l *LUN) Start(caller *aio.Request) bool {
	d, ok := l.oneCommand(caller)
	if !ok || l.Err() != nil {
		return false
	}
	if caller.Write {
		locked := l.rmwLock.TryRLock()
		if !locked {
			return false
		}
	}
	r := started{l.request(d, caller.Data, caller.Offset), caller}
	sent := l.s.start(&r)
	if !sent {
		r.unlock()
	}
	return sent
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

// start sends r and returns true, unless r would have to wait or another caller is waiting for room.
// It sends under the lock, because the command may end at any time once the lock is released.
func (s *Session) start(r *started) bool {
	c := s.newCommand(&r.request)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting > 0 || !s.hasRoomLocked() || !r.disk.confirmed() || r.refusal() != nil {
		s.spare.Put(c)
		return false
	}
	if err := s.attachData(c, r.data); err != nil {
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
	return r.caller != nil && o.err == nil && o.status == scsi.Good &&
		!o.overrun && o.moved == len(r.data) && r.disk.confirmed()
}

// detach recycles a started command that has ended.
func (c *command) detach() started {
	r := c.started
	c.started = started{}
	c.conn = nil
	r.disk.s.spare.Put(c)
	return r
}

// reportSuccess tells the caller that its request has succeeded.
// The session's lock must not be held, as the caller may start its next request.
func (c *command) reportSuccess() {
	r := c.detach()
	if r.cached {
		r.disk.cache.written.Add(1)
	}
	r.unlock()
	r.caller.Done(nil)
}

// handBack gives the caller a function that finishes the request, to run on a goroutine of its own.
func (c *command) handBack(o outcome) {
	o.conn = c.conn
	r := c.detach()
	r.first = &o
	r.caller.Done(func() error {
		defer r.unlock()
		return r.disk.result(r.disk.move(&r.request))
	})
}
