package session

import (
	"context"

	"github.com/srpinit/srpinit/internal/initiator/disk"
)

// Command is any SCSI command. It has these fields:
//
//	CDB         []byte         6 to 260 bytes
//	In          []byte         receives the command's data
//	Out         []byte         holds the command's data; only one of In and Out may be set
//	Timeout     time.Duration  runs from when it is sent; with zero, Config.CommandTimeout applies
//	Idempotent  bool           allows it to be sent again if it gets no response
type Command = disk.Command

// Result is the target's response to a [Command]. It has these fields:
//
//	Status    uint8   the SCSI status, which is 0 for GOOD
//	Sense     []byte  the raw sense data of a CHECK CONDITION
//	Residual  int     the bytes at the end of the buffer that have not moved; negative if it was too small
type Result = disk.Result

// ErrUnknownOutcome says that a command was sent and got no response. It may or may not have run.
var ErrUnknownOutcome = disk.ErrUnknownOutcome

// Do sends a command to the disk. Any status is a result, even a unit attention or BUSY.
// If the command gets no response and is not idempotent, the error wraps [ErrUnknownOutcome].
//
// A command that may change blocks counts as a write to the whole disk, and is fenced as one.
// One that may read blocks waits for the fence, so that it shows what has become of a lost write.
// Once a command has been sent, ctx ends the wait only if the command receives data.
func (l *LUN) Do(ctx context.Context, c Command) (Result, error) { return l.disk.Do(ctx, c) }
