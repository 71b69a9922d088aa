// Package fsck checks a file system with the system's fsck.TYPE.
package fsck

import (
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/tool"
)

// Why a check fails.
var (
	ErrDamaged   = errors.New("the file system has errors")
	ErrUnchecked = errors.New("the file system could not be checked")
)

// The bits of the exit code, from fsck(8). The one for a reboot matters only to a file system that is mounted.
const (
	corrected   = 1
	reboot      = 2
	uncorrected = 4
)

// Program returns the name of the program that checks a type of file system.
func Program(fsType string) string { return "fsck." + fsType }

// Check is one that has been started.
type Check struct {
	process *tool.Process
	repair  bool
}

// Start starts a check of d, which must not be mounted. With repair, it makes the repairs that need no person,
// as a boot does. Without, it writes nothing. The caller must close the result.
func Start(d blockdev.Device, fsType string, repair bool) (*Check, error) {
	mode := "-n"
	if repair {
		mode = "-a"
	}
	process, err := tool.Start(d.Root, Program(fsType), mode, d.Path)
	if err != nil {
		return nil, err
	}
	return &Check{process, repair}, nil
}

// Wait fails unless the file system may be mounted. repairs is the program's words, if it has made any.
// If ctx ends first, Wait fails with [tool.ErrRunning], and may be called again.
func (c *Check) Wait(ctx context.Context) (repairs string, err error) {
	_, err = c.process.Wait(ctx)
	exit, failed := errors.AsType[*tool.ExitError](err)
	switch {
	case !failed:
		return "", err
	case c.repair && exit.Code&^(corrected|reboot) == 0:
		return exit.Text, nil
	case exit.Code > 0 && exit.Code&(corrected|reboot|uncorrected) != 0:
		return "", fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	return "", fmt.Errorf("%w: %w", ErrUnchecked, err)
}

// Close leaves the check to finish by itself, if it still runs.
func (c *Check) Close() { c.process.Close() }
