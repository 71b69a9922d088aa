package ublk

import (
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/support/bufpool"
)

// slot runs one tag's requests, one at a time. Whoever has the request owns it, until that is committed.
type slot struct {
	q       *queue
	tag     tag
	desc    ioDesc
	request aio.Request
	buffer  *bufpool.Buffer // of request
	// inbox has the slot's goroutine finish a request that was started or, given nil, run one from the beginning.
	inbox chan func() error
}

func newSlot(q *queue, t tag) *slot {
	s := &slot{q: q, tag: t, inbox: make(chan func() error, 1)}
	s.request = aio.Request{Driver: q.driver, Done: s.done}
	q.workers.Go(func() {
		for rest := range s.inbox {
			if rest == nil {
				q.commit(t, q.answer(q.serving, t, s.desc))
			} else {
				s.finish(rest())
			}
		}
	})
	return s
}

// begin does not wait.
func (s *slot) begin(desc ioDesc) {
	if s.desc = desc; !s.start() {
		s.inbox <- nil
	}
}

func (s *slot) start() bool {
	q, r := s.q, &s.request
	r.Write = s.desc.op() == opWrite && s.desc.opFlags&flagFUA == 0 && !q.ReadOnly
	if !r.Write && s.desc.op() != opRead {
		return false
	}
	if s.buffer = q.Pool.TryGet(int(s.desc.length())); s.buffer == nil {
		return false
	}
	r.Data, r.Offset = s.buffer.B, s.desc.offset()
	if (!r.Write || q.fetch(s.tag, r.Data) == nil) && q.Disk.Start(r) {
		return true
	}
	s.release()
	return false
}

func (s *slot) done(rest func() error) {
	if rest != nil {
		s.inbox <- rest
	} else if err := s.deliver(); err != nil {
		s.inbox <- func() error { return err } // logging may wait
	} else {
		s.commit(nil)
	}
}

func (s *slot) finish(err error) {
	if err == nil {
		err = s.deliver()
	}
	s.commit(err)
}

// deliver copies a read's data to the kernel.
func (s *slot) deliver() error {
	if s.request.Write {
		return nil
	}
	return s.q.node.copy(unix.SYS_PWRITE64, s.tag, s.request.Data)
}

func (s *slot) commit(err error) {
	s.release()
	s.q.commit(s.tag, s.q.result(s.q.serving, s.desc, int(s.desc.length()), err))
}

func (s *slot) release() {
	s.q.Pool.Put(s.buffer)
	s.buffer, s.request.Data = nil, nil
}
