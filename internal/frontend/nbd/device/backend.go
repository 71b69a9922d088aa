package device

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// backends knows each device's backend. A newer kernel keeps that name itself, in the attribute backend.
//
// For an older one, a note has it. The note is named after the device and the inode of its attribute pid, which is new
// for each connection. So it never fits a later device of that name. The attribute's value must not be read: such a
// kernel takes it from a thread that may have ended. A note is a symbolic link, which is whole at once and needs no
// free block.
type backends struct {
	// block has a directory for each device. notes does not outlast a restart of the machine, as inodes repeat then.
	block, notes string
}

var machine = backends{block: "/sys/block", notes: "/run/srpinit/nbd"}

// keptByKernel reports whether a connected device needs no note.
func (b backends) keptByKernel(name string) bool { return sysfs.At(b.block, name).Has("backend") }

// noteOf returns the path of the note for a device's present connection.
func (b backends) noteOf(name string) (string, error) {
	var pid unix.Stat_t
	if err := unix.Stat(filepath.Join(b.block, name, "pid"), &pid); err != nil {
		return "", fmt.Errorf("%s is not connected: %w", name, err)
	}
	return filepath.Join(b.notes, fmt.Sprint(name, ".", pid.Ino)), nil
}

// of returns a device's backend, or "".
func (b backends) of(name string) string {
	if b.keptByKernel(name) {
		return sysfs.At(b.block, name).Text("backend")
	}
	note, err := b.noteOf(name)
	if err != nil {
		return ""
	}
	backend, _ := os.Readlink(note) // another program's device has none
	return backend
}

// find returns the names of the devices that have a backend.
func (b backends) find(backend string) (names []string) {
	for _, name := range sysfs.At(b.block).List("", "nbd*") {
		if b.of(name) == backend {
			names = append(names, name)
		}
	}
	return names
}

// keep makes sure that a new device's backend is known.
func (b backends) keep(name, backend string) error {
	if b.keptByKernel(name) {
		return nil
	}
	note, err := b.noteOf(name)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(b.notes, 0o755); err != nil {
		return err
	}
	return os.Symlink(backend, note)
}

// forget removes a backend's notes, whether or not their devices are still there.
func (b backends) forget(backend string) (err error) {
	for _, name := range sysfs.At(b.notes).List("", "nbd*") {
		note := filepath.Join(b.notes, name)
		if noted, _ := os.Readlink(note); noted != backend {
			continue
		}
		if removeErr := os.Remove(note); !errors.Is(removeErr, fs.ErrNotExist) {
			err = errors.Join(err, removeErr)
		}
	}
	return err
}
