// Package blockdev opens, flushes and claims block devices, whichever driver makes them.
//
// A process must not use it on a device that it serves: killed in such a call, it could never exit.
package blockdev

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// The reasons why a logout needs force.
var (
	ErrHeld    = errors.New("is mounted or held")
	ErrBlocked = errors.New("the path is down, and writes may be waiting for it")
	ErrFlush   = errors.New("cannot flush")
)

// Device is a path such as /dev/sdb, on the machine whose sys and dev are in Root.
type Device struct{ Root, Path string }

func (d Device) open(flags int) (*os.File, error) {
	return os.OpenFile(filepath.Join(d.Root, d.Path), os.O_RDONLY|unix.O_NONBLOCK|flags, 0)
}

// Sysfs returns the device's directory.
func (d Device) Sysfs() *sysfs.Dir { return sysfs.At(d.Root, "sys/class/block", filepath.Base(d.Path)) }

// Underlies reports whether other is d, one of its partitions, or a mapper or RAID device on it.
func (d Device) Underlies(other Device) bool {
	path, err := filepath.EvalSymlinks(filepath.Join(other.Root, other.Path))
	other.Path = "/dev/" + filepath.Base(path)
	if err != nil || !sysfs.At(other.Root).Has(other.Path) {
		return false
	}
	if other == d || d.Sysfs().Has(filepath.Base(path)+"/partition") {
		return true
	}
	return slices.ContainsFunc(other.Sysfs().List("slaves", "*"), func(name string) bool {
		return d.Underlies(Device{d.Root, "/dev/" + name})
	})
}

// Touch opens the device, which has the kernel read its partition table if it is yet to.
func (d Device) Touch() error {
	f, err := d.open(0)
	if err != nil {
		return err
	}
	return f.Close()
}

// Protect makes the device and its partitions read-only.
func (d Device) Protect() error {
	f, err := d.open(0)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := unix.IoctlSetPointerInt(int(f.Fd()), unix.BLKROSET, 1); err != nil {
		return fmt.Errorf("make %s read-only: %w", d.Path, err)
	}
	return nil
}

// Claims keeps file systems, swap, RAID and mappers off some devices and their partitions.
type Claims []*os.File

// Add claims d. It fails only if d is held, or we may not open it.
func (c *Claims) Add(d Device) error {
	f, err := d.open(unix.O_EXCL)
	switch {
	case err == nil:
		*c = append(*c, f)
	case errors.Is(err, fs.ErrPermission):
		return err
	case errors.Is(err, unix.EBUSY):
		return d.Held()
	}
	return nil
}

// Release ends the claims.
func (c *Claims) Release() {
	for _, f := range *c {
		_ = f.Close() // nothing was written
	}
	*c = nil
}
