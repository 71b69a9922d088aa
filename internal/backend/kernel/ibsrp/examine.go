package ibsrp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Finding is what the target now says of a disk, which the kernel may not know yet.
type Finding struct {
	// Gone says that the LUN is unmapped, and Swapped that it has another disk behind it.
	Gone, Swapped bool
	// Refusal is zero unless the LUN is there, but does not work.
	Refusal scsi.Sense
	// Size is zero if the target does not tell, as on a standby port.
	Size int64
	// Protected is nil if the target does not tell.
	Protected *bool
	// Excluded says that a reservation refuses what the disk is used for. Key is its holder's, if there is one.
	Excluded bool
	Key      scsi.ReservationKey
	// Access is spelled as in sysfs. It is empty without ALUA.
	Access string
}

// Survey is what the target says of a session's LUNs.
type Survey struct {
	// Findings has the disks that have answered, by LUN.
	Findings map[uint64]Finding
	// LUNs is all that the target has, if Listed.
	LUNs   []uint64
	Listed bool
}

// The sizes of the answers that we ask for. They are our choices.
const (
	pageLen        = 1024
	listedLUNs     = 255
	mostListedLUNs = 16383
)

// examination is the commands of one [Driver.Examine].
type examination struct {
	Driver
	session Session
	lock    *os.File
	wait    time.Duration
}

// Examine asks the target about some disks of a session, with commands that change nothing. The caller has just
// seen that the path works. After an error, the survey has what was found until then.
//
// A command that times out can take a disk offline. So each outlasts the session's wait for a lost path, and
// a session has only one at a time: while an earlier one is stuck, no process sends another.
func (d Driver) Examine(ctx context.Context, s Session, disks []Disk) (Survey, error) {
	survey := Survey{Findings: make(map[uint64]Finding)}
	disks = slices.DeleteFunc(slices.Clone(disks), func(disk Disk) bool { return disk.Offline })
	if len(disks) == 0 {
		return survey, nil
	}
	e, err := d.beginCommands(ctx, s)
	if err != nil {
		return survey, err
	}
	defer e.lock.Close()
	var failures error
	for _, disk := range disks {
		found, err := e.ask(ctx, disk)
		if err == nil {
			survey.Findings[disk.Number] = found
		}
		if err == nil && !survey.Listed {
			survey.LUNs, survey.Listed, err = e.list(ctx, disk)
		}
		if ctx.Err() != nil {
			return survey, context.Cause(ctx)
		}
		if d.unit(s, disk.Number).Has("") { // or it has just been removed
			failures = errors.Join(failures, err)
		}
	}
	return survey, failures
}

// beginCommands waits until a session has no command of ours. The caller must close the result's lock.
func (d Driver) beginCommands(ctx context.Context, s Session) (examination, error) {
	lock, err := d.lock(ctx, commandsLock(s))
	if err != nil && ctx.Err() != nil {
		return examination{}, context.Cause(ctx)
	} else if err != nil {
		return examination{}, err
	}
	timers, err := d.Timers(s)
	if err != nil {
		return examination{}, errors.Join(err, lock.Close())
	}
	return examination{Driver: d, session: s, lock: lock, wait: time.Duration(Wait(timers)+noticeTime) * time.Second}, nil
}

// ErrNotSent is in a failure of [Driver.Do] that has come before the command could leave.
var ErrNotSent = errors.New("no command was sent")

// Do sends one command to a disk, with the care of [Driver.Examine].
func (d Driver) Do(ctx context.Context, s Session, disk Disk, c Command) (Reply, error) {
	e, err := d.beginCommands(ctx, s)
	if err != nil {
		return Reply{}, fmt.Errorf("%w: %w", ErrNotSent, err)
	}
	defer e.lock.Close()
	replies, err := e.send(ctx, disk, c)
	if err != nil {
		return Reply{}, err
	}
	return replies[0], nil
}

func (e examination) send(ctx context.Context, disk Disk, commands ...Command) ([]Reply, error) {
	own := time.Duration(e.unit(e.session, disk.Number).Number("timeout")) * time.Second
	batch := Batch{Device: filepath.Join(e.Root, disk.Device), Timeout: max(own, e.wait), Commands: commands}
	if err := e.noteQuestion(disk); err != nil {
		return nil, err
	}
	return e.Send(ctx, batch, e.lock)
}

// list returns the target's LUNs. ok is false if it does not tell them all.
func (e examination) list(ctx context.Context, disk Disk) (luns []uint64, ok bool, err error) {
	for _, most := range []int{listedLUNs, mostListedLUNs} {
		size := scsi.LUNListLen(most)
		replies, err := e.send(ctx, disk, Command{CDB: scsi.ReportLUNs(uint32(size)), Len: size})
		if err != nil {
			return nil, false, err
		}
		var list scsi.LUNList
		if list.Parse(replies[0].Data) != nil {
			break
		}
		if len(list.LUNs) < list.Total {
			continue
		}
		for _, lun := range list.LUNs {
			luns = append(luns, lun.Number())
		}
		return luns, true, nil
	}
	return nil, false, nil
}

func (e examination) ask(ctx context.Context, disk Disk) (found Finding, err error) {
	const modeLen, reservationLen = 64, 24
	unit := e.unit(e.session, disk.Number)
	commands := []Command{
		{CDB: scsi.InquiryVPD(scsi.PageIdentification, pageLen), Len: pageLen},
		{CDB: scsi.ReadCapacity16(), Len: scsi.Capacity16Len},
		{CDB: scsi.ModeSenseCaching(modeLen), Len: modeLen},
		{CDB: scsi.ReserveIn(scsi.ActionReadReservation, reservationLen), Len: reservationLen},
	}
	var inquiry scsi.InquiryData
	if inquiry.Parse(rawAttribute(unit, "inquiry")) == nil && inquiry.TPGS != 0 {
		commands = append(commands, Command{CDB: scsi.ReportPortGroups(pageLen), Len: pageLen})
	}
	replies, err := e.send(ctx, disk, commands...)
	if err != nil {
		return found, err
	}
	names, capacity, settings, reservation := replies[0], replies[1], replies[2], replies[3]
	if saysGone(names) || capacity.Sense.Code == scsi.LUNNotSupported {
		return Finding{Gone: true}, nil
	}
	if len(replies) > 4 {
		found.Access = accessOf(names.Data, replies[4].Data)
	}
	if now, before := wwidIn(names.Data), wwidIn(rawAttribute(unit, "vpd_pg83")); now != "" && before != "" {
		found.Swapped = now != before
	}
	found.Size, capacity, err = e.sizeOf(ctx, disk, capacity)
	if err != nil {
		return found, err
	}
	if saysBroken(capacity.Sense) {
		found.Refusal = capacity.Sense
		return found, nil
	}
	var mode scsi.Mode
	if mode.Parse(settings.Data) == nil {
		found.Protected = &mode.WriteProtected
	}
	var held scsi.Reservation
	_ = held.Parse(reservation.Data) // a target may have no persistent reservations
	found.Key = held.Key
	readOnly := disk.ReadOnly || mode.WriteProtected
	switch {
	case readOnly && held.Type.AdmitsReaders():
	case settings.Status == scsi.ReservationConflict:
		found.Excluded = true
	case held.Type != 0:
		found.Excluded, err = e.refusesWrites(ctx, disk)
	}
	return found, err
}

// saysGone reports whether an answer to INQUIRY is that of an address with no unit behind it.
func saysGone(r Reply) bool {
	const typeMask, noType = 0x1f, 0x1f
	return r.Sense.Code == scsi.LUNNotSupported || len(r.Data) > 0 && r.Data[0]&typeMask == noType
}

// saysBroken reports whether a refusal says that a unit does not work. One that is starting, or that ALUA has given to
// another port, does work.
func saysBroken(sense scsi.Sense) bool {
	passing := []scsi.SenseCode{
		scsi.BecomingReady, scsi.ALUATransition, scsi.ALUAStandby, scsi.ALUAUnavailable, scsi.ALUAOffline,
	}
	switch {
	case sense.Deferred:
		return false
	case sense.Key == scsi.NotReady:
		return !slices.Contains(passing, sense.Code)
	}
	return sense.Key == scsi.HardwareError || sense.Key == scsi.MediumError
}

// sizeOf reads an answer to the long READ CAPACITY, and asks a disk that does not know that for the short one.
// It also returns the last answer.
func (e examination) sizeOf(ctx context.Context, disk Disk, answer Reply) (int64, Reply, error) {
	var capacity scsi.Capacity
	err := capacity.Parse(answer.Data)
	if answer.Sense.Key == scsi.IllegalRequest {
		replies, failure := e.send(ctx, disk, Command{CDB: scsi.ReadCapacity10(), Len: scsi.Capacity10Len})
		if failure != nil {
			return 0, answer, failure
		}
		answer = replies[0]
		err = (*scsi.Capacity10)(&capacity).Parse(answer.Data)
	}
	blockSize := int64(capacity.BlockSize)
	if err == nil && blockSize > 0 && uint64(capacity.LastLBA) < uint64(math.MaxInt64/blockSize) {
		return (int64(capacity.LastLBA) + 1) * blockSize, answer, nil
	}
	return 0, answer, nil
}

// refusesWrites reports whether a reservation keeps this path from writing. The target does not say which
// registration is ours. But it refuses MODE SELECT to all who may not write, before it looks at the command.
//
// The command must then fail, because SCST tells all other initiators of each MODE SELECT that succeeds. Linux's target
// rejects data that ends inside the header. SCST does not check that, but rejects a command without the PF bit.
func (e examination) refusesWrites(ctx context.Context, disk Disk) (bool, error) {
	const modeSelect6, halfHeader = 0x15, 2
	probe := Command{CDB: scsi.CDB{modeSelect6, 0, 0, 0, halfHeader}, Len: halfHeader, Out: true}
	replies, err := e.send(ctx, disk, probe)
	return err == nil && replies[0].Status == scsi.ReservationConflict, err
}

// wwidIn returns the name in an identification page, or "" if it has none.
func wwidIn(page []byte) string {
	var vpd scsi.VPD
	if vpd.Parse(page) != nil {
		return ""
	}
	wwid, _ := scsi.ParseWWID(vpd.Body) // it is empty after an error
	return wwid
}

// accessNames spells the ALUA states as sysfs does.
var accessNames = map[scsi.AccessState]string{
	scsi.AccessOptimized: "active/optimized", scsi.AccessNonOptimized: "active/non-optimized",
	scsi.AccessStandby: "standby", scsi.AccessUnavailable: "unavailable",
	scsi.AccessOffline: "offline", scsi.AccessTransitioning: "transitioning",
}

// accessOf returns the state of the port group that an identification page was read through.
func accessOf(page, portGroups []byte) string {
	const headerLen, associationAndType, groupOfPort = 4, 0x3f, 0x15
	var vpd scsi.VPD
	var all scsi.PortGroups
	if vpd.Parse(page) != nil || all.Parse(portGroups) != nil {
		return ""
	}
	for b := vpd.Body; len(b) >= headerLen && len(b) >= headerLen+int(b[3]); b = b[headerLen+int(b[3]):] {
		if b[1]&associationAndType != groupOfPort || b[3] != 4 {
			continue
		}
		for _, group := range all.Groups {
			if group.ID == binary.BigEndian.Uint16(b[6:]) {
				return accessNames[group.State]
			}
		}
	}
	return ""
}
