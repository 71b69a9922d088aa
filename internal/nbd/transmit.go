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

	"github.com/srpinit/srpinit/internal/bufpool"
)

// Past a budget we stop reading. A client's is maxPayload, of which a request costs at least a 128th.
// All clients together have twice that, so that one which stalls does not stall the rest.
const (
	minCost      = maxPayload / 128
	serverBudget = 2 * maxPayload
)

type request struct {
	flags   uint16
	command command
	cookie  uint64
	offset  uint64
	length  uint32
	data    *bufpool.Buffer // of a READ or WRITE
	turn    *change         // of a WRITE or TRIM
}

func (r *request) changes() bool { return r.command == commandWrite || r.command == commandTrim }

// transmit serves requests concurrently, and returns when those that it has read are answered.
func (c *client) transmit(ctx context.Context, e *Export) error {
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
		var size int
		if r.command == commandWrite || r.command == commandRead && r.length <= maxPayload {
			size = int(r.length)
		}
		if err := c.borrow(ctx, &r, size); err != nil {
			return err
		}
		if r.command == commandWrite {
			if _, err := io.ReadFull(c.in, r.data.B); err != nil {
				c.giveBack(&r)
				return err
			}
		}
		if r.changes() {
			r.turn = e.order.join(r.offset, r.length)
		}
		running.Go(func() {
			defer c.giveBack(&r)
			c.reply(ctx, &r, c.run(e, &r))
		})
	}
}

// borrow waits until both budgets allow r a buffer.
func (c *client) borrow(ctx context.Context, r *request, size int) error {
	if err := c.budget.Acquire(ctx, int64(max(size, minCost))); err != nil {
		return err
	}
	if err := c.server.budget.Acquire(ctx, int64(size)); err != nil {
		return err
	}
	r.data = bufpool.Get(size)
	return nil
}

func (c *client) giveBack(r *request) {
	size := len(r.data.B)
	r.data.Put()
	c.server.budget.Release(int64(size))
	c.budget.Release(int64(max(size, minCost)))
}

func (e *Export) check(r *request) errno {
	outside := r.offset > uint64(e.Size) || uint64(r.length) > uint64(e.Size)-r.offset
	switch {
	case r.flags&^commandFlagFUA != 0 || r.command > commandTrim || r.command == commandRead && r.length > maxPayload:
		return errnoInvalid
	case r.changes() && e.ReadOnly:
		return errnoPerm
	case outside && r.command == commandWrite:
		return errnoNoSpace
	case outside || r.command == commandTrim && !e.Trim:
		return errnoInvalid
	}
	return errnoNone
}

func (c *client) run(e *Export, r *request) errno {
	if r.turn != nil {
		r.turn.wait()
		defer e.order.leave(r.turn)
	}
	if refusal := e.check(r); refusal != errnoNone {
		return refusal
	}
	var err error
	switch offset, fua := int64(r.offset), r.flags&commandFlagFUA != 0; {
	case r.command == commandRead:
		_, err = e.Disk.ReadAt(r.data.B, offset)
	case r.command == commandWrite && fua:
		_, err = e.Disk.WriteAtFUA(r.data.B, offset)
	case r.command == commandWrite:
		_, err = e.Disk.WriteAt(r.data.B, offset)
	case r.command == commandFlush:
		err = e.Disk.Sync()
	default:
		if err = e.Disk.Discard(offset, int64(r.length)); err == nil && fua {
			err = e.Disk.Sync()
		}
	}
	if err == nil {
		return errnoNone
	}
	c.server.log.Error().Err(err).Str("export", e.Names[0]).Uint64("offset", r.offset).Msg("I/O failed")
	switch {
	case errors.Is(err, fs.ErrPermission):
		return errnoPerm
	case errors.Is(err, syscall.ENOSPC):
		return errnoNoSpace
	}
	return errnoIO
}

func (c *client) reply(ctx context.Context, r *request, result errno) {
	header := be.AppendUint32(be.AppendUint32(make([]byte, 0, 16), magicReply), uint32(result))
	reply := net.Buffers{be.AppendUint64(header, r.cookie), nil}[:1]
	if r.command == commandRead && result == errnoNone && r.length > 0 {
		reply = append(reply, r.data.B)
	}
	c.writing.Lock()
	defer c.writing.Unlock()
	if ctx.Err() != nil { // the disk may have used the first grace up
		_ = c.conn.SetWriteDeadline(time.Now().Add(shutdownGrace))
	}
	if _, err := reply.WriteTo(c.conn); err != nil {
		_ = c.conn.Close() // half a reply may be out; the reader reports the end
	}
}
