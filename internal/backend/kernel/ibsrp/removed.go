package ibsrp

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/srpinit/srpinit/internal/support/jsonfile"
)

func (d Driver) removalPath(s Session) string {
	return filepath.Join(d.runDir(), fmt.Sprintf("%v-%v.removed", s.IOCGUID, s.IDExt))
}

// Removed returns the LUNs at which [Driver.Remove] has taken a disk from the service of s.
func (d Driver) Removed(s Session) []uint64 {
	if note := readNote[retirement](d.removalPath(s)); note != nil {
		return note.LUNs
	}
	return nil
}

func (d Driver) noteRemoved(ctx context.Context, s Session, lun uint64) error {
	lock, err := d.lock(ctx, recordsLock)
	if err != nil {
		return err
	}
	defer lock.Close()
	luns := d.Removed(s)
	if slices.Contains(luns, lun) {
		return nil
	}
	return jsonfile.Write(d.removalPath(s), &retirement{LUNs: append(luns, lun)})
}
