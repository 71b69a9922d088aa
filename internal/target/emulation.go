package target

import (
	"cmp"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Emulation says how a target orders the commands of different sessions, and whose habits it has.
type Emulation uint8

const (
	// Native has one task set for each disk (TST 0), as Linux's target does.
	Native Emulation = iota
	// SeparateTaskSets has one for each channel (TST 1), so that only LUN RESET reaches another's commands.
	SeparateTaskSets
	// SCST has those too. Each login also raises unit attention 29/00 on each LUN, and
	// LOG SELECT waits for all that the disk is writing and then fails with INVALID FIELD IN CDB.
	// A registration serves only the oldest channel of its nexus, until that has closed and its tasks have ended.
	SCST
	// LIO is Native with the habits of Linux's target. The channels of a nexus share their unit attentions, which
	// also wait for its next login. An offline port refuses every command. Unregistering leaves the generation alone.
	LIO
)

// isReal reports whether e follows a real target where that departs from the standard.
func (e Emulation) isReal() bool { return e == SCST || e == LIO }

func (ch *Channel) emulation() Emulation { return ch.t.cfg.Emulate }

func (c *Config) inquiryData(peripheral scsi.Peripheral, tpgs scsi.TPGS) []byte {
	data := scsi.InquiryData{Peripheral: peripheral, TPGS: tpgs, Product: "file", Revision: "1"}
	data.Vendor = cmp.Or(c.Vendor, "srpinit")
	if c.Emulate != SCST {
		return data.Append(nil)
	}
	data.Vendor = cmp.Or(c.Vendor, scsi.SCSTFileVendor)
	versions := scsi.Versions{scsi.SCSTArchitecture, scsi.SCSTCommandSet}
	return versions.Extend(data.Append(nil))
}

func (c *Config) controlPage() *scsi.Control {
	page := &scsi.Control{TaskSet: scsi.TaskSetPerNexus, AbortedStatus: true}
	switch c.Emulate {
	case Native, LIO:
		page.TaskSet = scsi.TaskSetShared
	case SCST:
		page.SelfTestTime = scsi.SCSTSelfTestTime
	case SeparateTaskSets:
	}
	return page
}
