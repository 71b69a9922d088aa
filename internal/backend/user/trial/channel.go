// Package trial tests a channel that has just logged in, with commands that change nothing on the target.
package trial

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// Our choices.
const (
	// patience is the wait for one command. It covers many retransmissions.
	patience = 3 * time.Second
	// maxAttentions covers the unit attentions that can be queued.
	maxAttentions = 16
	// backlog is how many messages may wait to be read. One command gets one response.
	backlog = 8
)

// Channel sends one command at a time. It is not safe for concurrent use.
//
// It keeps the connection's credits up to date, so that a session can take over after commands that have all ended.
type Channel struct {
	conn *login.Conn
	// attention gets each unit attention, which the target may not report to the live session again.
	attention func(scsi.LUN, scsi.Sense)
	messages  chan []byte
	tag       srp.Tag
}

// New starts to receive on conn, which the caller closes. attention may be nil.
func New(conn *login.Conn, attention func(scsi.LUN, scsi.Sense)) *Channel {
	if attention == nil {
		attention = func(scsi.LUN, scsi.Sense) {}
	}
	c := &Channel{conn: conn, attention: attention, messages: make(chan []byte, backlog)}
	conn.Receive(func(iu []byte) {
		select {
		case c.messages <- append([]byte(nil), iu...):
		default:
			conn.Abort(errors.New("the target sends messages that nothing has asked for"))
		}
	})
	return c
}

// command is a SCSI command that takes no data to the target.
type command struct {
	lun scsi.LUN
	cdb scsi.CDB
	// room is the size of the buffer for its data.
	room int
	// padTo lengthens its message with zeroes, which a target ignores.
	padTo int
}

// reply is how a command has ended.
type reply struct {
	// refusal is nil if the status is GOOD.
	refusal *session.CommandError
	// data is what the target says that it has sent. arrived counts the bytes on the wire, which may be more.
	data    []byte
	arrived int
}

// run repeats a command until it gets no unit attention. After an error the command may still be running.
func (c *Channel) run(ctx context.Context, cmd command) (r reply, err error) {
	for range maxAttentions {
		r, err = c.issue(ctx, cmd)
		if err != nil || r.refusal == nil || r.refusal.SenseKey != uint8(scsi.UnitAttention) {
			break
		}
	}
	return r, err
}

func (c *Channel) issue(ctx context.Context, cmd command) (reply, error) {
	c.tag++
	request := srp.Cmd{Tag: c.tag, LUN: cmd.lun, CDB: cmd.cdb}
	buffer := make([]byte, cmd.room)
	if cmd.room > 0 {
		region, err := c.conn.Register(buffer, connection.RemoteWrite)
		if err != nil {
			return reply{}, fmt.Errorf("register a buffer: %w", err)
		}
		request.Format, request.Buffers = srp.FormatDirect, []ib.RETH{ib.RETH(region)}
	}
	iu := request.Append(nil)
	iu = append(iu, make([]byte, max(cmd.padTo-len(iu), 0))...)
	rsp, err := c.exchange(ctx, iu)
	if err != nil {
		return reply{}, fmt.Errorf("%v: %w", cmd.cdb.Opcode(), err)
	}
	r := reply{refusal: c.refusal(cmd, rsp)}
	if cmd.room == 0 {
		return r, nil
	}
	claimed := rsp.In.Used(cmd.room)
	r.arrived, err = c.conn.Revoke(connection.Region(request.Buffers[0]), claimed)
	if err != nil {
		return reply{}, fmt.Errorf("revoke a key: %w", err)
	}
	r.data = buffer[:min(r.arrived, claimed)]
	return r, nil
}

// exchange sends a command once there is a credit for it, and waits for its response.
func (c *Channel) exchange(ctx context.Context, iu []byte) (*srp.Rsp, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("%w within %v", session.ErrTimeout, patience))
	defer cancel()
	for c.conn.Limits.Credits < 1 {
		if _, err := c.receive(ctx); err != nil {
			return nil, err
		}
	}
	c.conn.Limits.Credits--
	if err := c.conn.Send(iu, nil); err != nil {
		return nil, err
	}
	for {
		rsp, err := c.receive(ctx)
		if err != nil || rsp != nil && rsp.Tag == c.tag {
			return rsp, err
		}
	}
}

// receive handles one message, and returns it if it is a response.
func (c *Channel) receive(ctx context.Context) (*srp.Rsp, error) {
	select {
	case iu := <-c.messages:
		return c.handle(iu)
	case <-c.conn.Done():
		return nil, c.conn.Err()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (c *Channel) handle(iu []byte) (rsp *srp.Rsp, err error) {
	kind, tag, err := srp.Peek(iu)
	if err != nil {
		return nil, err
	}
	switch kind {
	case srp.TypeRsp:
		rsp = new(srp.Rsp)
		err = rsp.Parse(iu)
		c.conn.Limits.Credits += int(rsp.Credits)
	case srp.TypeCredReq:
		var req srp.CredReq
		if err := req.Parse(iu); err != nil {
			return nil, err
		}
		c.conn.Limits.Credits += int(req.Credits)
		err = c.conn.Send(srp.AppendBare(nil, srp.TypeCredRsp, tag), nil)
	case srp.TypeAERReq:
		var req srp.AERReq
		if err := req.Parse(iu); err != nil {
			return nil, err
		}
		c.conn.Limits.Credits += int(req.Credits)
		c.note(req.LUN, req.Sense)
		err = c.conn.Send(srp.AppendBare(nil, srp.TypeAERRsp, tag), nil)
	case srp.TypeTLogout:
		err = connection.ErrDisconnected
	default:
	}
	return rsp, err
}

// refusal returns why a command has failed, or nil.
func (c *Channel) refusal(cmd command, rsp *srp.Rsp) *session.CommandError {
	processed := !rsp.HasCode || rsp.Code == srp.ResponseOK
	if processed && rsp.Status == scsi.Good {
		return nil
	}
	sense := c.note(cmd.lun, rsp.Sense)
	return &session.CommandError{
		Opcode: uint8(cmd.cdb.Opcode()), Status: uint8(rsp.Status),
		SenseKey: uint8(sense.Key), ASC: uint8(sense.Code >> 8), ASCQ: uint8(sense.Code),
	}
}

// note decodes sense data, and passes it on if the target reports it only once.
func (c *Channel) note(lun scsi.LUN, data []byte) scsi.Sense {
	var sense scsi.Sense
	if err := sense.Parse(data); err != nil {
		return scsi.Sense{}
	}
	if sense.Key == scsi.UnitAttention || sense.Deferred {
		c.attention(lun, sense)
	}
	return sense
}
