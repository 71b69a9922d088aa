package main

import (
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/internal/errcode"
)

// exitCodes is the released contract of the command line.
var exitCodes = map[errcode.Code]int{
	errcode.Failed:   1,
	errcode.BadInput: 2,
	errcode.NotFound: 3,
	errcode.Refused:  4,
	errcode.TimedOut: 5,
	errcode.InUse:    6,
	errcode.Partial:  7,
}

// childExit is the exit code of a child process that has printed its own failure.
type childExit int

func (c childExit) Error() string { return fmt.Sprintf("the daemon has exited with code %d", int(c)) }

// exitCode returns the exit code for a failure.
func exitCode(err error) int {
	if child, ok := errors.AsType[childExit](err); ok {
		return int(child)
	}
	if code, known := exitCodes[errcode.Of(err)]; known {
		return code
	}
	return exitCodes[errcode.Failed]
}
