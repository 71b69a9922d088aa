package trial

import (
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/session"
)

// fullSize is the largest payload of a RoCE packet. With any path MTU, a transfer of that size has a full packet.
const fullSize = 4096

// Fix is the advice for a path that loses large packets.
const Fix = "a switch or the target probably has a smaller MTU than the local port: give them all the same MTU, " +
	"or log out and log in again with --set path.mtu=1024"

// largePacketsError says that a path carries small packets, and loses full-size ones.
type largePacketsError struct {
	// outbound says that those to the target are lost. Otherwise those from it are.
	outbound bool
	cause    error
}

// LostLargePackets reports whether err says that a path carries small packets, and loses full-size ones.
func LostLargePackets(err error) bool {
	_, lost := errors.AsType[*largePacketsError](err)
	return lost
}

func (e *largePacketsError) Error() string {
	direction := "from"
	if e.outbound {
		direction = "to"
	}
	return fmt.Sprintf("small packets arrive, but large ones %s the target are lost", direction)
}

func (e *largePacketsError) Unwrap() error { return e.cause }

// smallCommand fits the smallest packet, and so does its reply.
func smallCommand() command {
	return command{cdb: scsi.Inquiry(scsi.InquiryLen), room: scsi.InquiryLen}
}

// Moved says in which directions a full-size packet has arrived. A target may give no way to move one.
type Moved struct{ Sent, Received bool }

// Packets sends a small command, and then moves a full-size packet in each direction. If only those are lost,
// [LostLargePackets] says so of the error.
//
// It sends only INQUIRY, which works on standby and under a reservation, and takes no unit attention.
// So it receives a full-size packet only from a target that pads its replies, as Linux's does.
func (c *Channel) Packets(ctx context.Context) (Moved, error) {
	if _, err := c.run(ctx, smallCommand()); err != nil {
		return Moved{}, err
	}
	padded := smallCommand()
	padded.padTo = min(fullSize, c.conn.Limits.MessageSize)
	if _, err := c.run(ctx, padded); err != nil {
		return Moved{}, blameSize(ctx, err, true)
	}
	r, err := c.run(ctx, command{cdb: scsi.Inquiry(fullSize), room: fullSize})
	if err != nil {
		return Moved{}, blameSize(ctx, err, false)
	}
	return Moved{Sent: padded.padTo == fullSize, Received: r.arrived == fullSize}, nil
}

// blameSize explains the failure of a large transfer that follows a small one.
func blameSize(ctx context.Context, err error, outbound bool) error {
	silent := errors.Is(err, session.ErrTimeout) || errors.Is(err, connection.ErrTimeout)
	// An adapter ends the channel when it has retransmitted too often.
	gaveUp := !outbound && errors.Is(err, connection.ErrDisconnected)
	if ctx.Err() == nil && (silent || gaveUp) {
		return &largePacketsError{outbound: outbound, cause: err}
	}
	return err
}

// Read receives a full-size packet from any target, by reading the first blocks of a wanted LUN, or of any if none is.
// That can take a unit attention. A LUN that refuses is no error.
func (c *Channel) Read(ctx context.Context, wanted []uint64) error {
	luns, err := c.candidates(ctx, wanted)
	if err != nil {
		return err
	}
	for _, lun := range luns {
		read, err := c.readFullSize(ctx, lun)
		if read || err != nil {
			return err
		}
	}
	return nil
}

// candidates returns a few LUNs to read from.
func (c *Channel) candidates(ctx context.Context, wanted []uint64) (luns []scsi.LUN, err error) {
	const few = 8
	for _, number := range wanted[:min(len(wanted), few)] {
		luns = append(luns, scsi.NewLUN(number))
	}
	if len(luns) > 0 {
		return luns, nil
	}
	room := scsi.LUNListLen(few)
	r, err := c.run(ctx, command{cdb: scsi.ReportLUNs(uint32(room)), room: room})
	var list scsi.LUNList
	_ = list.Parse(r.data) // without a list there is nothing to read
	return list.LUNs, err
}

// readFullSize reads a LUN's first blocks, and reports whether a full-size packet came of that.
func (c *Channel) readFullSize(ctx context.Context, lun scsi.LUN) (bool, error) {
	const maxBlockSize = 64 << 10
	cdb := scsi.ReadCapacity10()
	r, err := c.run(ctx, command{lun: lun, cdb: cdb, room: int(cdb.AllocationLen())})
	if err != nil {
		return false, err
	}
	var capacity scsi.Capacity10
	parsed := capacity.Parse(r.data) == nil
	size := int(capacity.BlockSize)
	if r.refusal != nil || !parsed || size == 0 || size > maxBlockSize {
		return false, nil
	}
	blocks := (fullSize + size - 1) / size
	r, err = c.run(ctx, command{lun: lun, cdb: scsi.Read(scsi.Extent{Blocks: uint32(blocks)}), room: blocks * size})
	if err != nil && c.answers(ctx) { // a lost packet would hold up all later ones, so the disk is merely slow
		return false, err
	}
	return r.arrived >= fullSize, blameSize(ctx, err, false)
}

// answers reports whether a small command gets a quick reply.
func (c *Channel) answers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, patience/3)
	defer cancel()
	_, err := c.run(ctx, smallCommand())
	return err == nil
}
