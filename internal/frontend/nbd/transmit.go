package nbd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/support/bufpool"
)

type request struct {
	flags   uint16
	command command
	cookie  uint64
	offset  uint64
	length  uint32
	data    *bufpool.Buffer // of a READ or WRITE
	turn    *change         // if it changes the disk
}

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

// transmit serves requests concurrently, and returns when those that it has read are answered.
func (c *client) transmit(ctx context.Context, e *Export) error {
	offered := e.clients.add(c.conn)
	if !offered {
		return net.ErrClosed
	}
	defer e.clients.remove(c.conn)
	c.server.clients.Add(1)
	defer c.server.clients.Add(-1)
	var running sync.WaitGroup
	defer running.Wait()
	header := make([]byte, requestLen)
	for {
		if _, err := io.ReadFull(c.in, header); err != nil {
			return err
		}
		r := request{
			flags: be.Uint16(header[4:]), command: command(be.Uint16(header[6:])),
			cookie: be.Uint64(header[8:]), offset: be.Uint64(header[16:]), length: be.Uint32(header[24:]),
		}
		switch {
		case be.Uint32(header) != magicRequest:
			return errors.New("bad request magic")
		case r.command == commandDisconnect:
			return nil
		case r.command == commandWrite && r.length > maxPayload:
			return fmt.Errorf("a write has %d bytes, and the limit is %d", r.length, maxPayload)
		}
		if err := c.accept(ctx, e, &r); err != nil {
			if r.data != nil {
				c.buffers.Put(r.data)
			}
			return err
		}
		running.Go(func() {
			defer c.buffers.Put(r.data)
			c.answer(ctx, e, &r)
		})
	}
}

// accept gets a buffer for r. For a change, it also reads the data, and queues r in the export's order.
func (c *client) accept(ctx context.Context, e *Export, r *request) (err error) {
	var size int
	if r.command == commandWrite || r.command == commandRead && r.length <= maxPayload {
		size = int(r.length)
	}
	r.data, err = c.buffers.Get(ctx, size)
	if err != nil || !r.changes() {
		return err
	}
	if _, err := io.ReadFull(c.in, r.data.B); err != nil {
		return err
	}
	r.turn = e.order.join(r.offset, r.length)
	// What a dead client has left in the socket may be older than its successor's writes.
	if hungUp(c.conn) {
		e.order.leave(r.turn)
		return io.EOF
	}
	return nil
}

// hungUp reports whether a connection is closed in both directions, so that no reply can arrive.
func hungUp(conn net.Conn) (gone bool) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := socket.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) {
			state := []unix.PollFd{{Fd: int32(fd)}}
			_, _ = unix.Poll(state, 0) // it does not block, and leaves the state empty on failure
			gone = state[0].Revents&unix.POLLHUP != 0
		})
	}
	return gone || err != nil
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

// answer runs a request and replies. It logs a failure only if the client learns of it:
// one whose export has been handed to another process repeats the request there.
func (c *client) answer(ctx context.Context, e *Export, r *request) {
	result, err := c.run(e, r)
	sent := c.reply(ctx, r, result)
	if err == nil || !sent {
		return
	}
	event := c.server.log.Error().Err(err).Str("export", e.Names[0])
	if r.command == commandFlush { // which has no offset
		event.Msg("a flush failed")
		return
	}
	event.Uint64("offset", r.offset).Msg("I/O failed")
}

// run executes a request, after the earlier changes that overlap it. The error is the disk's.
func (c *client) run(e *Export, r *request) (errno, error) {
	if r.turn != nil {
		r.turn.wait()
		defer e.order.leave(r.turn)
	}
	if refusal := e.check(r); refusal != errnoNone {
		return refusal, nil
	}
	var err error
	offset := int64(r.offset)
	fua := r.flags&commandFlagFUA != 0
	switch {
	case r.command == commandRead:
		_, err = e.Disk.ReadAt(r.data.B, offset)
	case r.command == commandWrite && fua:
		_, err = e.Disk.WriteAtFUA(r.data.B, offset)
	case r.command == commandWrite:
		_, err = e.Disk.WriteAt(r.data.B, offset)
	case r.command == commandFlush:
		err = e.Disk.Sync()
	case r.command == commandWriteZeroes:
		err = e.Disk.WriteZeroes(offset, int64(r.length), r.flags&commandFlagNoHole == 0)
	default:
		err = e.Disk.Discard(offset, int64(r.length))
	}
	if err == nil && fua && r.changes() && r.command != commandWrite {
		err = e.Disk.Sync()
	}
	return errnoOf(err), err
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

// reply sends a request's result, with the data of a read. It reports whether it could.
func (c *client) reply(ctx context.Context, r *request, result errno) bool {
	header := be.AppendUint32(make([]byte, 0, 16), magicReply)
	header = be.AppendUint32(header, uint32(result))
	header = be.AppendUint64(header, r.cookie)
	reply := append(make(net.Buffers, 0, 2), header)
	if r.command == commandRead && result == errnoNone && r.length > 0 {
		reply = append(reply, r.data.B)
	}
	c.writing.Lock()
	defer c.writing.Unlock()
	if ctx.Err() != nil { // the disk may have taken longer than shutdownGrace
		_ = c.conn.SetWriteDeadline(time.Now().Add(shutdownGrace))
	}
	if _, err := reply.WriteTo(c.conn); err != nil {
		_ = c.conn.Close() // half a reply may be out; the reader reports the end
		return false
	}
	return true
}
