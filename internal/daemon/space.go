package daemon

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/attach"
)

// explainFull adds the next step to an error that a lack of space in d has caused.
func (d Dir) explainFull(err error) error {
	if !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EDQUOT) {
		return err
	}
	return attach.Fail(attach.Failed, err, fmt.Sprintf("Free some space on the file system of %s, and try again.", d))
}

// full reports whether d's file system has run out of blocks or of inodes. One that has no limit counts none.
func (d Dir) full() bool {
	var stat unix.Statfs_t
	if unix.Statfs(string(d), &stat) != nil {
		return false
	}
	return stat.Blocks > 0 && stat.Bavail == 0 || stat.Files > 0 && stat.Ffree == 0
}
