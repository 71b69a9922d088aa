package disk

import (
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// noBarrierError says why the target cannot show that the writes of an old channel have ended.
type noBarrierError string

func (e noBarrierError) Error() string { return string(e) }

const (
	errSeparateTaskSets noBarrierError = "the target orders each session's commands separately (TST is not 0)"
	errUnknownTaskSets  noBarrierError = "the target does not say how it orders commands (it has no control mode page)"
	errReservedTaskSets noBarrierError = "a reservation hides how the target orders commands (its control mode page)"
	errResetRefused     noBarrierError = "the target has no barrier for another session's commands, and refuses LUN RESET"
)

// embeddedVendor is srpinit's own target. Its first release has no control page, and no write outlives a channel there.
const embeddedVendor = "srpinit"

// barrier waits until the target has ended the unit's earlier commands, from any channel. It aborts nothing.
// writes is how many writes may be among them. If the target has no such barrier, the error is a [noBarrierError].
func (d *Disk) barrier(ctx context.Context, u unit, writes int) error {
	vendor := d.Info().Vendor
	// Every target gets the ORDERED command. Even where it is no barrier, it detects a port on standby.
	_, err := u.execute(ctx, channel.Task{CDB: testUnitReady(), Ordered: true})
	if err != nil {
		return err
	}
	control, err := u.controlPage(ctx)
	// With no write in doubt, a page that a reservation hides counts as a missing one.
	controlReserved := reserved(err) && writes == 0
	if err != nil && !controlReserved {
		return err
	}
	scst, err := u.isSCST(ctx, vendor, control)
	if err != nil {
		return err
	}
	d.sharedRegistrations.Store(!scst && !controlReserved)
	if scst { // whatever its TST: with 0, ORDERED waits only until SCST has submitted a write to a block device
		err = u.drainSCST(ctx, writes)
		// A registered host meets a conflict for as long as its old session is busy, and so must try again.
		if reserved(err) && !d.registered.Load() {
			return noBarrierError("SCST's barrier meets a reservation: " + err.Error())
		}
		if !errors.Is(err, errNotSCST) {
			return err
		}
	}
	switch {
	case control == nil && vendor == embeddedVendor:
		return nil
	case controlReserved:
		return errReservedTaskSets
	case control == nil:
		return errUnknownTaskSets
	case control.TaskSet != scsi.TaskSetShared:
		return errSeparateTaskSets
	}
	return nil
}

// controlPage reads the control mode page. It returns nil if the unit has none.
func (u unit) controlPage(ctx context.Context) (*scsi.Control, error) {
	var data []byte
	err := u.report(ctx, scsi.ModeSenseControl(modeLen), func(b []byte) error {
		data = b
		return nil
	})
	refusal, refused := errors.AsType[*CommandError](err)
	illegal := refused && refusal.key() == scsi.IllegalRequest && refusal.code() != scsi.LUNNotSupported
	if err != nil && !illegal {
		return nil, err
	}
	control := new(scsi.Control)
	err = control.Parse(data)
	if err != nil {
		control = nil
	}
	return control, nil
}

// isSCST recognises SCST's virtual disks by their default vendors. As the vendor can be
// configured, it also does so by three constants together, none of which can.
func (u unit) isSCST(ctx context.Context, vendor string, control *scsi.Control) (bool, error) {
	if vendor == scsi.SCSTFileVendor || vendor == scsi.SCSTBlockVendor {
		return true, nil
	}
	if control == nil || control.SelfTestTime != scsi.SCSTSelfTestTime {
		return false, nil
	}
	var versions scsi.Versions
	err := u.report(ctx, scsi.Inquiry(scsi.InquiryVersionsLen), versions.Parse)
	if err != nil {
		return false, err
	}
	return versions[0] == scsi.SCSTArchitecture && slices.Contains(versions[:], scsi.SCSTCommandSet), nil
}

var errNotSCST = errors.New("the target names itself SCST, but does not behave like SCST")

// drainSCST waits for an SCST disk's running commands. It sends LOG SELECT, which SCST holds until nothing else
// runs on the device, in any session. Only then does SCST answer INVALID FIELD IN CDB, so that answer is the proof.
//
// It does not wait for a write that is still queued for one of SCST's threads, which stays alive if its channel
// could not be closed. Such writes start when a LOG SELECT has ended, so one round for each write covers them all.
func (u unit) drainSCST(ctx context.Context, writes int) error {
	for range max(writes, 1) {
		err := u.command(ctx, scsi.LogSelect())
		refusal, refused := errors.AsType[*CommandError](err)
		switch {
		case err == nil:
			return errNotSCST
		case !refused:
			return err
		case refusal.key() != scsi.IllegalRequest || refusal.code() == scsi.LUNNotSupported:
			return err
		case refusal.code() != scsi.InvalidField:
			return errNotSCST
		}
	}
	return nil
}

// reset completes a LUN RESET, which ends the unit's commands in every task set, those of other hosts too.
// Our own would get no response, so it first lets them end. It spares another disk that has appeared behind the LUN.
func (d *Disk) reset(ctx context.Context, rt route) error {
	d.holds.Add(1)
	defer d.signal()
	defer d.holds.Add(-1)
	busy := func(p *Path) bool { return p.commands.Load() > 0 }
	poll(ctx, func() bool { return !slices.ContainsFunc(*d.paths.Load(), busy) })
	if err := rt.path.identifyAgain(ctx, rt.link); err != nil {
		return err
	}
	err := rt.link.Reset(ctx, rt.path.addr)
	if errors.Is(err, channel.ErrResetRefused) {
		return errResetRefused
	}
	return err
}
