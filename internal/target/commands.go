package target

import (
	"cmp"
	"encoding/hex"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

var (
	invalidOpcode    = &scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.InvalidOpcode}
	invalidField     = &scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.InvalidField}
	invalidParameter = &scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.InvalidParameter}
	outOfRange       = &scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.LBAOutOfRange}
	noSuchLUN        = &scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.LUNNotSupported}
	writeProtected   = &scsi.Sense{Key: scsi.DataProtect, Code: scsi.WriteProtected}
	outOfSpace       = &scsi.Sense{Key: scsi.DataProtect, Code: scsi.OutOfSpace}
	readError        = &scsi.Sense{Key: scsi.MediumError, Code: scsi.ReadError}
	writeError       = &scsi.Sense{Key: scsi.MediumError, Code: scsi.WriteError}
)

// execute runs the SCSI command. Any data from the initiator is in buf.
func (t *task) execute() {
	begun := t.state.CompareAndSwap(taskQueued, taskExecuting)
	if !begun {
		t.endAborted()
		return
	}
	d := t.disk
	op := t.cmd.CDB.Opcode()
	if op != scsi.OpReportLUNs && op != scsi.OpInquiry {
		t.executeIfAllowed(d)
		return
	}
	var refusal *scsi.Sense
	if d != nil {
		refusal = t.accessRefusal(d)
	}
	switch {
	case refusal != nil:
		t.finish(refusal)
	case op == scsi.OpReportLUNs:
		t.report(t.ch.lunList().Append(nil))
	default:
		t.report(t.inquire(d))
	}
}

// executeIfAllowed runs the command, unless a unit attention, the port's state or a reservation stops it.
func (t *task) executeIfAllowed(d *Disk) {
	if d == nil {
		t.finish(noSuchLUN)
		return
	}
	sense := t.ch.attentions[t.cmd.LUN.Number()].take()
	if sense == nil {
		sense = cmp.Or(d.refusal.Load(), t.accessRefusal(d))
	}
	switch {
	case sense != nil:
		t.finish(sense)
	case t.conflicts(d):
		t.rsp.Status = scsi.ReservationConflict
		t.finish(nil)
	default:
		t.executeOn(d)
	}
}

func (t *task) executeOn(d *Disk) {
	cdb := &t.cmd.CDB
	if !t.supports(d, cdb.Opcode()) {
		t.finish(invalidOpcode)
		return
	}
	switch cdb.Opcode() {
	case scsi.OpTestUnitReady:
		t.finish(nil)
	case scsi.OpRead10, scsi.OpRead16:
		t.read(d)
	case scsi.OpWrite10, scsi.OpWrite16:
		t.afterDelay(d, (*task).write)
	case scsi.OpWriteSame16:
		t.afterDelay(d, (*task).writeSame)
	case scsi.OpSyncCache10, scsi.OpSyncCache16:
		t.sync(d, 0)
	case scsi.OpUnmap:
		t.afterDelay(d, (*task).unmap)
	case scsi.OpReadCapacity10:
		t.report((*scsi.Capacity10)(d.capacity()).Append(nil))
	case scsi.OpServiceActionIn:
		if cdb.ServiceAction() != scsi.ActionReadCapacity16 {
			t.finish(invalidField)
			return
		}
		t.report(d.capacity().Append(nil))
	case scsi.OpModeSense6:
		t.report(t.modeData(d))
	case scsi.OpMaintenanceIn:
		t.maintenanceIn(d)
	case scsi.OpMaintenanceOut:
		t.setPortGroups(d)
	case scsi.OpReserveIn:
		t.report(d.reservations.report(cdb.ServiceAction()))
	case scsi.OpReserveOut:
		t.reserveOut(d)
	default: // SCST's LOG SELECT
		t.finish(invalidField)
	}
}

func (t *task) supports(d *Disk, op scsi.Opcode) bool {
	switch op {
	case scsi.OpWriteSame16:
		return !d.NoWriteSame
	case scsi.OpLogSelect:
		return t.ch.emulation() == SCST
	case scsi.OpTestUnitReady, scsi.OpInquiry, scsi.OpReportLUNs, scsi.OpModeSense6,
		scsi.OpRead10, scsi.OpRead16, scsi.OpWrite10, scsi.OpWrite16, scsi.OpSyncCache10, scsi.OpSyncCache16, scsi.OpUnmap,
		scsi.OpReadCapacity10, scsi.OpServiceActionIn, scsi.OpMaintenanceIn, scsi.OpMaintenanceOut,
		scsi.OpReserveIn, scsi.OpReserveOut:
		return true
	}
	return false
}

func (t *task) maintenanceIn(d *Disk) {
	op, single := t.cmd.CDB.ReportedOpcode()
	switch action := t.cmd.CDB.ServiceAction(); {
	case action == scsi.ActionReportPortGroups:
		t.reportPortGroups(d)
	case action == scsi.ActionReportOpcodes && single:
		support := scsi.CommandSupport{Known: true, Supported: t.supports(d, op)}
		t.report(support.Append(nil))
	default:
		t.finish(invalidField)
	}
}

// modeData returns the answer to MODE SENSE, or nil for a page that we do not have.
func (t *task) modeData(d *Disk) []byte {
	caching := (&scsi.Mode{WriteProtected: d.writeProtected(), FUA: !d.NoFUA}).Append(nil)
	control := t.ch.t.cfg.controlPage().Append(nil)[scsi.ModeHeaderLen:]
	var data []byte
	switch t.cmd.CDB.ModePage() {
	case scsi.ModePageCaching:
		data = caching
	case scsi.ModePageControl:
		data = slices.Concat(caching[:scsi.ModeHeaderLen], control)
	case scsi.ModePageAll:
		data = slices.Concat(caching, control)
	default:
		return nil
	}
	data[0] = byte(len(data) - 1)
	return data
}

// report sends data, cut to the allocation length. With nil, it fails the command: we do not have that page.
func (t *task) report(data []byte) {
	if data == nil {
		t.finish(invalidField)
		return
	}
	t.reply(data[:min(int64(len(data)), int64(t.cmd.CDB.AllocationLen()))])
}

func (ch *Channel) lunList() *scsi.LUNList {
	var list scsi.LUNList
	for n, d := range ch.disks {
		if d.mappedToLUNs() {
			list.LUNs = append(list.LUNs, scsi.NewLUN(uint64(n)))
		}
	}
	list.Total = len(list.LUNs)
	return &list
}

func (t *task) inquire(d *Disk) []byte {
	page, vital := t.cmd.CDB.VPD()
	if !vital && page == 0 {
		switch {
		case d == nil:
			return t.ch.t.cfg.inquiryData(scsi.PeripheralNone, 0)
		case d.unreachable.Load() && d.Access(t.ch.port.group) == scsi.AccessUnavailable:
			return t.ch.t.cfg.inquiryData(scsi.PeripheralUnreachable, t.tpgs(d))
		}
		return t.ch.t.cfg.inquiryData(scsi.PeripheralDisk, t.tpgs(d))
	}
	if d == nil || !vital {
		return nil
	}
	var body []byte
	switch page {
	case scsi.PageSupported:
		body = []byte{
			byte(scsi.PageSupported), byte(scsi.PageSerial), byte(scsi.PageIdentification),
			byte(scsi.PageBlockLimits), byte(scsi.PageProvisioning),
		}
	case scsi.PageSerial:
		body = hex.AppendEncode(nil, d.name())
	case scsi.PageIdentification:
		body = append(scsi.AppendNAA(nil, d.name()), d.Designators...)
		if port := t.ch.port; port.relative != 0 {
			body = scsi.AppendPortDesignators(body, port.relative, port.group)
		}
	case scsi.PageBlockLimits:
		limits := d.limits()
		body = limits.Append(nil)
	case scsi.PageProvisioning:
		body = t.provisioning(d).Append(nil)
	default:
		return nil
	}
	return (&scsi.VPD{Page: page, Body: body}).Append(nil)
}

func (t *task) provisioning(d *Disk) *scsi.Provisioning {
	return &scsi.Provisioning{Unmap: true, WriteSame: !d.NoWriteSame && t.ch.emulation() != LIO}
}

// blocks returns the part of buf that a READ or WRITE covers, and its place on the disk.
func (t *task) blocks(d *Disk, out bool) (data []byte, offset int64, sense *scsi.Sense) {
	extent := t.cmd.CDB.Extent()
	offset, length, ok := d.locate(extent)
	switch {
	case !ok:
		return nil, 0, outOfRange
	case d.Limits.MaxTransfer != 0 && extent.Blocks > d.Limits.MaxTransfer:
		return nil, 0, invalidField
	case length > int64(len(t.buf.B)) || length > 0 && t.cmd.Out != out:
		return nil, 0, invalidField
	}
	return t.buf.B[:length], offset, nil
}

func (t *task) read(d *Disk) {
	data, offset, sense := t.blocks(d, false)
	if sense == nil {
		data, sense = d.read(data, offset)
	}
	if sense != nil {
		t.finish(sense)
		return
	}
	t.reply(data)
}

// afterDelay runs a command that changes the disk, once [Config.Delay] has passed.
func (t *task) afterDelay(d *Disk, run func(*task, *Disk)) {
	var delay time.Duration
	if choose := t.ch.t.cfg.Delay; choose != nil {
		delay = choose(&t.cmd)
	}
	if delay <= 0 {
		run(t, d)
		return
	}
	t.ch.t.slow.Go(func() {
		time.Sleep(delay)
		run(t, d)
	})
}

func (t *task) write(d *Disk) {
	data, offset, sense := t.blocks(d, true)
	if sense == nil && t.cmd.CDB.FUA() && d.NoFUA {
		sense = invalidField
	}
	if sense == nil {
		sense = d.write(data, offset)
	}
	switch {
	case sense != nil:
		t.finish(sense)
	case t.cmd.CDB.FUA():
		t.sync(d, len(data))
	default:
		t.respond(len(data), nil)
		t.release()
	}
}

func (t *task) sync(d *Disk, moved int) {
	t.ch.t.slow.Go(func() {
		sense := d.sync()
		t.respond(moved, sense)
		t.release()
	})
}

func (t *task) unmap(d *Disk) {
	var list scsi.UnmapList
	err := list.Parse(t.buf.B)
	if err != nil || !t.cmd.Out {
		t.finish(invalidParameter)
		return
	}
	sense := d.unmap(list.Extents)
	t.respond(len(t.buf.B), sense)
	t.release()
}
