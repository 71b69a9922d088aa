package nbd

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/support/bufpool"
)

// request runs a client's requests, one at a time. Only the goroutine that has the current one may use it.
type request struct {
	client *client
	io     aio.Request
	// inbox passes work to the request's goroutine: a function that finishes a started request,
	// or nil to run the request from the beginning. It is nil until there is such work.
	inbox chan func() error

	flags   uint16
	command command
	cookie  uint64
	offset  uint64
	length  uint32
	data    *bufpool.Buffer // of a READ or WRITE
	turn    *change         // if it changes the disk

	reply   [replyLen]byte
	payload []byte // follows reply
	failure error  // the disk's
}

// newRequest gives each request a queue of its own, so that a client uses all channels.
func newRequest(c *client, number int) *request {
	r := &request{client: c}
	r.io = aio.Request{Queue: number, Driver: c.driver, Done: r.done}
	return r
}

// parse reads a request's header. It returns errDisconnect if that is the client's last.
func (r *request) parse(header []byte) error {
	r.flags, r.command = be.Uint16(header[4:]), command(be.Uint16(header[6:]))
	r.cookie, r.offset, r.length = be.Uint64(header[8:]), be.Uint64(header[16:]), be.Uint32(header[24:])
	switch {
	case be.Uint32(header) != magicRequest:
		return errors.New("bad request magic")
	case r.command == commandDisconnect:
		return errDisconnect
	case r.command == commandWrite && r.length > maxPayload:
		return fmt.Errorf("a write has %d bytes, and the limit is %d", r.length, maxPayload)
	}
	return nil
}

var errDisconnect = errors.New("the client has asked to disconnect")

func (r *request) fua() bool     { return r.flags&commandFlagFUA != 0 }
func (r *request) writes() bool  { return r.command == commandWrite || r.command == commandWriteZeroes }
func (r *request) changes() bool { return r.writes() || r.command == commandTrim }

// valid reports whether we know the command and its flags.
func (r *request) valid() bool {
	flags := uint16(commandFlagFUA)
	if r.command == commandWriteZeroes {
		flags |= commandFlagNoHole
	}
	return r.flags&^flags == 0 && r.command <= commandWriteZeroes && r.command != commandCache
}

// bufferSize returns the bytes of data that the request moves.
func (r *request) bufferSize() int {
	if r.command == commandWrite || r.command == commandRead && r.length <= maxPayload {
		return int(r.length)
	}
	return 0
}

// check returns the error with which to refuse a request, or errnoNone.
func (e *Export) check(r *request) errno {
	outside := r.offset > uint64(e.Len()) || uint64(r.length) > uint64(e.Len())-r.offset
	switch {
	case !r.valid() || r.command == commandRead && r.length > maxPayload:
		return errnoInvalid
	case r.changes() && !e.Writable():
		return errnoPerm
	case outside && r.writes():
		return errnoNoSpace
	case outside || r.command == commandTrim && !e.Trim:
		return errnoInvalid
	}
	return errnoNone
}

// begin starts the request, or passes it to its goroutine. It does not wait.
func (r *request) begin() {
	started := r.start()
	if !started {
		r.pass(nil)
	}
}

// start starts a read or a plain write on this goroutine. It reports false if the request needs a blocking call.
func (r *request) start() bool {
	e := r.client.export
	r.io.Write = r.command == commandWrite && !r.fua() && r.turn.first()
	if !r.io.Write && r.command != commandRead || e.check(r) != errnoNone {
		return false
	}
	r.io.Data, r.io.Offset = r.data.B, int64(r.offset)
	return e.Disk.Start(&r.io)
}

// done is the [aio.Request.Done] of a started request, and must not block.
func (r *request) done(rest func() error) {
	if rest == nil {
		r.finish(errnoNone, nil)
		return
	}
	r.pass(rest)
}

// pass gives the request's goroutine its work. That goroutine is kept, as a new one would have to grow its stack.
func (r *request) pass(rest func() error) {
	if r.inbox == nil {
		r.inbox = make(chan func() error, 1)
		r.client.running.Go(r.work)
	}
	r.inbox <- rest
}

func (r *request) work() {
	for rest := range r.inbox {
		if rest == nil {
			r.run()
			continue
		}
		err := rest()
		r.finish(errnoOf(err), err)
	}
}

// close ends the goroutine of a request that is not in use.
func (r *request) close() {
	if r.inbox != nil {
		close(r.inbox)
	}
}

// run does the request with blocking calls, after the earlier changes that overlap it.
func (r *request) run() {
	if r.turn != nil {
		r.turn.wait()
	}
	if refusal := r.client.export.check(r); refusal != errnoNone {
		r.finish(refusal, nil)
		return
	}
	err := r.execute(r.client.export.Disk)
	r.finish(errnoOf(err), err)
}

func (r *request) execute(d Disk) (err error) {
	offset := int64(r.offset)
	switch {
	case r.command == commandRead:
		_, err = d.ReadAt(r.data.B, offset)
	case r.command == commandWrite && r.fua():
		_, err = d.WriteAtFUA(r.data.B, offset)
	case r.command == commandWrite:
		_, err = d.WriteAt(r.data.B, offset)
	case r.command == commandFlush:
		err = d.Sync()
	case r.command == commandWriteZeroes:
		err = d.WriteZeroes(offset, int64(r.length), r.flags&commandFlagNoHole == 0)
	default:
		err = d.Discard(offset, int64(r.length))
	}
	if err == nil && r.fua() && r.changes() && r.command != commandWrite {
		err = d.Sync()
	}
	return err
}

func errnoOf(err error) errno {
	switch {
	case err == nil:
		return errnoNone
	case errors.Is(err, fs.ErrPermission):
		return errnoPerm
	case errors.Is(err, syscall.ENOSPC):
		return errnoNoSpace
	}
	return errnoIO
}

// finish lets the changes behind the request run, and queues its reply. It does not block.
func (r *request) finish(result errno, failure error) {
	c := r.client
	if r.turn != nil {
		c.export.order.leave(r.turn)
	}
	be.PutUint32(r.reply[:], magicReply)
	be.PutUint32(r.reply[4:], uint32(result))
	be.PutUint64(r.reply[8:], r.cookie)
	if r.command == commandRead && result == errnoNone {
		r.payload = r.data.B
	}
	r.failure = failure
	c.replies.add(r)
	c.stream.Wake()
}

// reset lets go of all that the request has used.
func (r *request) reset() { r.data, r.io.Data, r.payload, r.turn, r.failure = nil, nil, nil, nil, nil }
