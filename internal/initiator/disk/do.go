package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// Command is any SCSI command.
type Command struct {
	// CDB has 6 to 260 bytes. In receives the command's data, or Out holds it. At most one may be set.
	CDB, In, Out []byte
	// Timeout runs from when the command is sent. With zero it is timed like any other.
	Timeout time.Duration
	// Idempotent allows it to be sent again if it gets no response.
	Idempotent bool
}

// Result is the target's response to a [Command].
type Result struct {
	// Status is the SCSI status, which is 0 for GOOD.
	Status uint8
	// Sense is the raw sense data of a CHECK CONDITION.
	Sense []byte
	// Residual is how many bytes at the end of the buffer have not moved. It is negative if the buffer was too small.
	Residual int
}

const (
	minCDBLen = 6
	maxCDBLen = 260
)

// Do sends a command on the best path, and waits for one if there is none. Any status is a result, even a unit
// attention. If the command gets no response and is not idempotent, the error wraps [ErrUnknownOutcome].
//
// A command that may change blocks counts as a write to the whole disk.
// One that may read blocks waits for the fence, so that it shows what has become of a lost write.
// Once a command has been sent, ctx ends the wait only if the command receives data.
func (d *Disk) Do(ctx context.Context, c Command) (Result, error) {
	r, err := d.rawRequest(&c)
	if err != nil {
		return Result{}, d.wrap(err)
	}
	if r.writes {
		if err := d.blocks.share(ctx, r.span); err != nil {
			return Result{}, d.wrap(err)
		}
		defer d.blocks.unshare(r.span)
	}
	o, err := d.run(ctx, new(search), r, nil)
	if refused(err) && o.Err == nil && o.Status != scsi.Good { // no other path has done better
		err = nil
	}
	if err != nil {
		return Result{}, d.wrap(err)
	}
	return c.result(r, &o), nil
}

// Do is like [Disk.Do], but makes one attempt on this path's first channel, whatever its state.
// It fails with [ErrPathDown] if the command was not sent for lack of a link.
func (p *Path) Do(ctx context.Context, c Command) (Result, error) {
	d := p.d
	r, err := d.rawRequest(&c)
	if err != nil {
		return Result{}, d.wrap(err)
	}
	link := p.n.Link()
	if link == nil {
		return Result{}, d.wrap(ErrPathDown)
	}
	r.once = true
	o, err := d.runPinned(ctx, route{p, link}, r)
	if lost(err) && !errors.Is(err, ErrUnknownOutcome) {
		err = ErrPathDown
	}
	if err != nil {
		return Result{}, d.wrap(err)
	}
	return c.result(r, &o), nil
}

func (d *Disk) rawRequest(c *Command) (*request, error) {
	switch {
	case len(c.CDB) < minCDBLen || len(c.CDB) > maxCDBLen:
		return nil, fmt.Errorf("a CDB has %d to %d bytes, not %d: %w", minCDBLen, maxCDBLen, len(c.CDB), fs.ErrInvalid)
	case len(c.In) > 0 && len(c.Out) > 0:
		return nil, fmt.Errorf("a command with data in both directions: %w", errors.ErrUnsupported)
	case max(len(c.In), len(c.Out)) > math.MaxInt32 || c.Timeout < 0:
		return nil, fmt.Errorf("a buffer of 2 GiB or more, or a negative timeout: %w", fs.ErrInvalid)
	}
	r := &request{Task: channel.Task{Data: c.Out, Out: len(c.Out) > 0, Timeout: c.Timeout}, raw: true, once: !c.Idempotent}
	if n := copy(r.CDB[:], c.CDB); n < len(c.CDB) {
		r.ExtraCDB = make([]byte, min((len(c.CDB)-n+3)&^3, srp.MaxExtraCDB))
		copy(r.ExtraCDB, c.CDB[n:])
	}
	switch {
	case len(c.In) > 0:
		r.Data, r.abandonable = make([]byte, len(c.In)), true
		if !readsNoBlock(r.CDB) {
			r.span = everything
		}
	case !keepsBlocks(r.CDB.Opcode()):
		r.span, r.writes, r.cached = everything, true, !d.known.Load().mode.WriteThrough
	}
	return r, nil
}

// keepsBlocks reports whether a command is known to change no block. Such a command must pass while the fence cannot,
// since it may be what lets the fence through.
func keepsBlocks(op scsi.Opcode) bool {
	const reserve6, release6, reserve10, release10 = 0x16, 0x17, 0x56, 0x57
	switch op {
	case scsi.OpTestUnitReady, scsi.OpSyncCache10, scsi.OpSyncCache16, scsi.OpReserveOut, scsi.OpMaintenanceOut,
		reserve6, release6, reserve10, release10:
		return true
	}
	return false
}

// readsNoBlock reports whether a command that receives data is known to tell nothing of the blocks.
func readsNoBlock(cdb scsi.CDB) bool {
	const requestSense, logSense, modeSense10 = 0x03, 0x4d, 0x5a
	switch cdb.Opcode() {
	case scsi.OpInquiry, scsi.OpModeSense6, scsi.OpReadCapacity10, scsi.OpReserveIn, scsi.OpReportLUNs,
		scsi.OpMaintenanceIn, requestSense, logSense, modeSense10:
		return true
	case scsi.OpServiceActionIn:
		capacity := scsi.ReadCapacity16()
		return cdb.ServiceAction() == capacity.ServiceAction()
	}
	return false
}

func (c *Command) result(r *request, o *reply) Result {
	if len(c.In) > 0 {
		copy(c.In, r.Data[:o.Moved])
	}
	return Result{Status: uint8(o.Status), Sense: o.RawSense, Residual: cmp.Or(-o.Overrun, len(r.Data)-o.Moved)}
}

// judgeRaw takes any response for the result, except that of an inactive port while the disk has other paths.
// As for any request, success counts only once the disk proves to be the same.
// [Path.Do] is exempt, since a change of reservations can itself make that check fail.
func (d *Disk) judgeRaw(ctx context.Context, rt route, r *request, o *reply) error {
	if o.Ran() && o.stale && !r.pinned {
		if !r.once {
			return rt.path.stillSame(ctx, rt)
		}
		if err := rt.path.identify(ctx, rt.link); err != nil {
			return unknownOutcome(r, fmt.Errorf("the answer may be another disk's: %w", err))
		}
	}
	if o.Ran() || r.pinned || !d.multipath() {
		return nil
	}
	if err := newCommandError(r.CDB.Opcode(), &o.Outcome); notReady(err) {
		rt.path.noteNotReady(err)
		if d.hasReadyPath() {
			return err
		}
	}
	return nil
}

// unknownOutcome is the failure of a command that was sent. cause may be nil.
func unknownOutcome(r *request, cause error) error {
	if cause == nil {
		cause = channel.ErrTimeout // its link lives, so it has been aborted
	}
	return finalError{fmt.Errorf("%v: %w: %w", r.CDB.Opcode(), ErrUnknownOutcome, cause)}
}
