package target

import (
	"bytes"
	"errors"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// writeSame runs WRITE SAME (16). Like Linux's target by default, LIO refuses the UNMAP bit.
func (t *task) writeSame(d *Disk) {
	extent, unmap := t.cmd.CDB.Extent(), t.cmd.CDB.Unmaps()
	offset, length, inRange := d.locate(extent)
	var sense *scsi.Sense
	switch {
	case unmap && !t.provisioning(d).WriteSame:
		sense = invalidOpcode
	case !t.cmd.Out || len(t.buf.B) != d.BlockSize:
		sense = invalidField
	case extent.Blocks == 0 || uint64(extent.Blocks) > d.limits().MaxWriteSame:
		sense = invalidField
	case !inRange:
		sense = outOfRange
	default:
		sense = d.fill(t.buf.B, offset, length, unmap)
	}
	t.respond(len(t.buf.B), sense)
	t.release()
}

// fill repeats a block over length bytes. With unmap, zeroes become a hole where the file can have one.
func (d *Disk) fill(block []byte, offset, length int64, unmap bool) *scsi.Sense {
	if d.writeProtected() {
		return writeProtected
	}
	if unmap && bytes.Count(block, []byte{0}) == len(block) {
		err := d.punchHole(offset, length)
		if !errors.Is(err, errors.ErrUnsupported) {
			return writeSense(err)
		}
	}
	chunk := bytes.Repeat(block, int(min(length, maxTransfer))/len(block))
	for end := offset + length; offset < end; offset += int64(len(chunk)) {
		sense := d.write(chunk[:min(int64(len(chunk)), end-offset)], offset)
		if sense != nil {
			return sense
		}
	}
	return nil
}
