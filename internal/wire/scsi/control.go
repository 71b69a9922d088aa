package scsi

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

// TaskSetType is the TST field: whose commands a task attribute orders.
type TaskSetType uint8

// One task set for all I_T nexuses, or one for each.
const (
	TaskSetShared   TaskSetType = 0
	TaskSetPerNexus TaskSetType = 1
)

// Control is the answer to MODE SENSE (6) for the control page.
type Control struct {
	TaskSet TaskSetType
	// AbortedStatus is the TAS bit: a command that another nexus aborts ends with TASK ABORTED.
	AbortedStatus bool
	// SelfTestTime is the extended self-test completion time in seconds, or 0 if the page ends before it.
	SelfTestTime uint16
}

// ModeHeaderLen is what precedes the block descriptors and pages of MODE SENSE (6).
const ModeHeaderLen = 4

const (
	controlPageLen = 12
	// oldControlPageLen is the page of SCSI-2.
	oldControlPageLen = 8
)

// Append encodes c, after a mode header.
func (c *Control) Append(b []byte) []byte {
	b, p := wire.Extend(b, ModeHeaderLen+controlPageLen)
	p[0] = ModeHeaderLen + controlPageLen - 1
	page := p[ModeHeaderLen:]
	page[0], page[1] = ModePageControl, controlPageLen-2
	page[2], page[5] = byte(c.TaskSet)<<5, wire.Bit(c.AbortedStatus, 0x40)
	be.PutUint16(page[10:], c.SelfTestTime)
	return b
}

// Parse decodes mode data, whose first page must be the control page.
func (c *Control) Parse(b []byte) error {
	if err := wire.Need("mode data", b, ModeHeaderLen); err != nil {
		return err
	}
	start := ModeHeaderLen + int(b[3])
	b = b[:min(len(b), 1+int(b[0]))]
	if err := wire.Need("control page", b, start+oldControlPageLen); err != nil {
		return err
	}
	page := b[start:]
	if page[0]&0x7f != ModePageControl {
		return fmt.Errorf("mode page 0x%02x is not the control page: %w", page[0]&0x7f, wire.ErrMalformed)
	}
	*c = Control{TaskSet: TaskSetType(page[2] >> 5), AbortedStatus: page[5]&0x40 != 0}
	if len(page) >= controlPageLen && 2+int(page[1]) >= controlPageLen {
		c.SelfTestTime = be.Uint16(page[10:])
	}
	return nil
}
