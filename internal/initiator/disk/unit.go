package disk

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// unit asks a logical unit about itself, on one link. It waits neither for another link, nor for a unit that
// is not ready. Its commands write no blocks and own their buffers, so a context may end the wait for them.
type unit struct {
	n    *nexus.Nexus
	link *nexus.Link
	addr scsi.LUN
	// channel is the link's first, unless it is set.
	channel int
	// gate, if set, keeps each command back until its path has shown the disk.
	gate *gate
}

// gate admits a command only while its path is confirmed. It implements [channel.Owner].
type gate struct{ path *Path }

func (g *gate) Admit() error {
	if !g.path.confirmed() {
		return errUnconfirmed
	}
	return nil
}

func (*gate) Record() {}
func (*gate) Finish() {}

// onNexus runs ask on the nexus's link, and again on the next if a command is lost.
func onNexus(ctx context.Context, n *nexus.Nexus, addr scsi.LUN, what string, ask func(unit) error) error {
	var tries retries
	for {
		link, err := n.Await(ctx)
		if err != nil {
			return err
		}
		err = ask(unit{n: n, link: link, addr: addr})
		if !lost(err) {
			return err
		}
		if err := tries.afterLoss(n, what); err != nil {
			return err
		}
		n.CountRetry()
	}
}

// reportPatiently is [unit.report] on any link of a nexus. It waits for a unit that is not ready.
func reportPatiently(
	ctx context.Context, n *nexus.Nexus, addr scsi.LUN, cdb scsi.CDB, parse func([]byte) error,
) error {
	var tries retries
	return onNexus(ctx, n, addr, cdb.Opcode().String(), func(u unit) error {
		for {
			err := u.report(ctx, cdb, parse)
			if !becomingReady(err) && (!n.CanRoam() || !notReady(err)) {
				return err
			}
			left := roam(u.link, err)
			if left {
				return channel.ErrEnded
			}
			if err := tries.pauseWithin(ctx, n, &tries.unready, err); err != nil {
				return err
			}
		}
	})
}

// execute issues a task until it has run or cannot. It returns the bytes moved.
func (u unit) execute(ctx context.Context, task channel.Task) (int, error) {
	var tries retries
	for {
		c := &channel.Command{Task: task, LUN: u.addr}
		if u.gate != nil {
			if err := u.gate.path.stillSame(ctx, route{u.gate.path, u.link}); err != nil {
				return 0, err
			}
			c.Owner = u.gate
		}
		o, _ := u.link.Do(ctx, u.channel, c, ctx.Done())
		if errors.Is(o.Err, errUnconfirmed) {
			continue
		}
		if o.Ran() || o.Err != nil {
			return o.Moved, o.Err
		}
		if err := tries.afterStatus(ctx, u.n, task.CDB.Opcode(), &o); err != nil {
			return 0, err
		}
		u.n.CountRetry()
	}
}

// command runs one that has no data.
func (u unit) command(ctx context.Context, cdb scsi.CDB) error {
	_, err := u.execute(ctx, channel.Task{CDB: cdb})
	return err
}

func testUnitReady() scsi.CDB { return scsi.CDB{byte(scsi.OpTestUnitReady)} }

// report runs a command that returns data, and hands parse only what the target really sent.
func (u unit) report(ctx context.Context, cdb scsi.CDB, parse func([]byte) error) error {
	data := make([]byte, cdb.AllocationLen())
	moved, err := u.execute(ctx, channel.Task{CDB: cdb, Data: data})
	if err != nil {
		return err
	}
	return parse(data[:moved])
}

// reportWhole is report for an answer of any length.
// It offers size bytes, and then more for as long as parse finds the answer cut short.
func (u unit) reportWhole(
	ctx context.Context, ask func(size uint32) scsi.CDB, size uint32, parse func([]byte) error,
) error {
	const growth = 8
	for {
		err := u.report(ctx, ask(size), parse)
		if !errors.Is(err, wire.ErrTruncated) || size*growth > math.MaxUint16 {
			return err
		}
		size *= growth
	}
}

// vpd returns the body of a page. It asks for 255 bytes first, which is the most that old disks accept.
func (u unit) vpd(ctx context.Context, page scsi.Page) ([]byte, error) {
	var data []byte
	keep := func(b []byte) error {
		data = b
		return nil
	}
	if err := u.report(ctx, scsi.InquiryVPD(page, math.MaxUint8), keep); err != nil {
		return nil, err
	}
	if n := scsi.VPDLen(data); n > len(data) {
		if err := u.report(ctx, scsi.InquiryVPD(page, uint16(min(n, math.MaxUint16))), keep); err != nil {
			return nil, err
		}
	}
	var v scsi.VPD
	if err := v.Parse(data); err != nil {
		return nil, err
	}
	if v.Page != page {
		return nil, fmt.Errorf("asked for VPD page 0x%02x and got 0x%02x", uint8(page), uint8(v.Page))
	}
	return v.Body, nil
}
