package blockdev

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Unprotect undoes [Device.Protect]. A device that its driver has made read-only stays so.
func (d Device) Unprotect() error {
	f, err := d.open(0)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := unix.IoctlSetPointerInt(int(f.Fd()), unix.BLKROSET, 0); err != nil {
		return fmt.Errorf("make %s writable: %w", d.Path, err)
	}
	return nil
}
