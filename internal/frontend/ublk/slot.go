package ublk

import (
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/support/bufpool"
)

// slot runs one tag's requests, one at a time. Only the goroutine that has the current request may use it.
type slot struct {
	q       *queue
	tag     tag
	desc    ioDesc
	request aio.Request
	buffer  *bufpool.Buffer // of request
	// inbox passes work to the slot's goroutine: a function that finishes a started request,
	// or nil to run the request from the beginning.
	inbox chan func() error
}

func newSlot(q *queue, t tag) *slot {
	s := &slot{q: q, tag: t, inbox: make(chan func() error, 1)}
	s.request = aio.Request{Queue: q.channelOf(t), Driver: q.driver, Done: s.done}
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

// begin starts a request, or passes it to the slot's goroutine. It does not wait.
func (s *slot) begin(desc ioDesc) {
	s.desc = desc
	started := s.start()
	if !started {
		s.inbox <- nil
	}
}

// start starts a read or a plain write on this goroutine. It reports false if the request needs a blocking call.
func (s *slot) start() bool {
	q, r := s.q, &s.request
	r.Write = s.desc.op() == opWrite && s.desc.opFlags&flagFUA == 0 && !q.ReadOnly
	if !r.Write && s.desc.op() != opRead {
		return false
	}
	s.buffer = q.Pool.TryGet(int(s.desc.length()))
	if s.buffer == nil {
		return false
	}
	r.Data, r.Offset = s.buffer.B, s.desc.offset()
	if r.Write {
		if err := q.fetch(s.tag, r.Data); err != nil { // the blocking call meets it again, and reports it
			s.release()
			return false
		}
	}
	started := q.Disk.Start(r)
	if !started {
		s.release()
	}
	return started
}

// done is the request's [aio.Request.Done], and must not block.
func (s *slot) done(rest func() error) {
	if rest != nil {
		s.inbox <- rest
		return
	}
	if err := s.deliver(); err != nil {
		s.inbox <- func() error { return err } // logging may wait
		return
	}
	s.commit(nil)
}

// finish ends a started request on the slot's goroutine.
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
	return s.q.deliver(s.tag, s.request.Data)
}

// commit gives the buffer back, and the result to the kernel.
func (s *slot) commit(err error) {
	s.release()
	s.q.commit(s.tag, s.q.result(s.q.serving, s.desc, int(s.desc.length()), err))
}

func (s *slot) release() {
	s.q.Pool.Put(s.buffer)
	s.buffer, s.request.Data = nil, nil
}
