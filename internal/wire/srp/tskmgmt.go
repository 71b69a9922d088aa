package srp

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Function is a task management function.
type Function uint8

// The functions that Linux's target has.
const (
	AbortTask Function = 0x01
	LUNReset  Function = 0x08
)

func (f Function) String() string {
	switch f {
	case AbortTask:
		return "ABORT TASK"
	case LUNReset:
		return "LUN RESET"
	}
	return fmt.Sprintf("task management function 0x%02x", uint8(f))
}

// TskMgmt is an SRP_TSK_MGMT. Its response has a code.
type TskMgmt struct {
	Tag      Tag
	LUN      scsi.LUN
	Function Function
	// Task is the command to abort.
	Task Tag
}

const tskMgmtLen = 48

// Append encodes t.
func (t *TskMgmt) Append(b []byte) []byte {
	b, p := start(b, TypeTskMgmt, t.Tag, tskMgmtLen)
	copy(p[20:], t.LUN[:])
	p[30] = byte(t.Function)
	be.PutUint64(p[32:], uint64(t.Task))
	return b
}

// Parse decodes an SRP_TSK_MGMT.
func (t *TskMgmt) Parse(b []byte) error {
	tag, err := expect("SRP_TSK_MGMT", b, TypeTskMgmt, tskMgmtLen)
	if err != nil {
		return err
	}
	*t = TskMgmt{tag, scsi.LUN(b[20:]), Function(b[30]), Tag(be.Uint64(b[32:]))}
	return nil
}
