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

	"golang.org/x/sync/semaphore"

	"github.com/srpinit/srpinit/internal/bufpool"
)

// A client's requests share maxPayload bytes, and each costs at least a 128th: past that we stop reading.
const minCost = maxPayload / 128

type request struct {
	flags   uint16
	command command
	cookie  uint64
	offset  uint64
	length  uint32
	data    *bufpool.Buffer // of a READ or WRITE
}

// transmit serves requests concurrently, and returns when those that it has read are answered.
func (c *client) transmit(ctx context.Context, e *Export) error {
	var running sync.WaitGroup
	defer running.Wait()
	budget := semaphore.NewWeighted(maxPayload)
	header := make([]byte, requestLen)
	for {
		if _, err := io.ReadFull(c.in, header); err != nil {
			return err
		}
		r := request{be.Uint16(header[4:]), command(be.Uint16(header[6:])), be.Uint64(header[8:]), be.Uint64(header[16:]), be.Uint32(header[24:]), nil}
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
		cost := int64(max(size, minCost))
		if err := budget.Acquire(ctx, cost); err != nil {
			return err
		}
		r.data = bufpool.Get(size)
		if r.command == commandWrite {
			if _, err := io.ReadFull(c.in, r.data.B); err != nil {
				return err
			}
		}
		running.Go(func() {
			defer budget.Release(cost)
			defer r.data.Put()
			c.reply(ctx, &r, c.run(e, &r))
		})
	}
}

func (e *Export) check(r *request) errno {
	changes := r.command == commandWrite || r.command == commandTrim
	outside := r.offset > uint64(e.Size) || uint64(r.length) > uint64(e.Size)-r.offset
	switch {
	case r.flags&^commandFlagFUA != 0 || r.command > commandTrim || r.command == commandRead && r.length > maxPayload:
		return errnoInvalid
	case changes && e.ReadOnly:
		return errnoPerm
	case outside && r.command == commandWrite:
		return errnoNoSpace
	case outside || r.command == commandTrim && !e.Trim:
		return errnoInvalid
	}
	return errnoNone
}

func (c *client) run(e *Export, r *request) errno {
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
	c.log.Error().Err(err).Str("export", e.Names[0]).Uint64("offset", r.offset).Msg("I/O failed")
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
