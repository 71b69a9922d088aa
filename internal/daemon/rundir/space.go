package rundir

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/errcode"
)

// ExplainFull adds the next step to an error that a lack of space in d has caused. It returns any other as it is.
func (d Dir) ExplainFull(err error) error {
	if !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EDQUOT) {
		return err
	}
	return errcode.Wrap(errcode.Failed, err, fmt.Sprintf("Free some space on the file system of %s, and try again.", d))
}

// IsFull reports whether d's file system has run out of blocks or of inodes. One that has no limit counts none.
func (d Dir) IsFull() bool {
	var stat unix.Statfs_t
	if err := unix.Statfs(string(d), &stat); err != nil {
		return false
	}
	return stat.Blocks > 0 && stat.Bavail == 0 || stat.Files > 0 && stat.Ffree == 0
}
