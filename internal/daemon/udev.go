package daemon

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// udevDir has a file of properties for each device. It is the same for every run directory,
// because packaging/udev/61-srpinit.rules names it.
const udevDir = "/run/srpinit/udev"

// uevent is an action that the kernel can report of a device.
type uevent string

const (
	// ueventAdd is the only one on which LVM activates volumes. The kernel sends none when it connects an NBD device,
	// and that of a ublk device comes before the device's properties.
	ueventAdd    uevent = "add"
	ueventChange uevent = "change"
)

// udevEntry is the file from which udev's rules read the properties of one device.
// So they need not ask the daemon. None of its methods waits for udev, or for I/O on the device.
type udevEntry struct {
	device *sysfs.Dir
	file   string
}

// udevEntryOf returns the entry of the device that has a name now. A later device of that name gets another.
func udevEntryOf(root, device string) udevEntry {
	name := filepath.Base(device)
	dir := sysfs.At(root, "sys/block", name)
	return udevEntry{device: dir, file: filepath.Join(root, udevDir, name+"."+instanceOf(dir))}
}

// instanceOf returns the number that tells a device from others of its name, as the rules find it.
func instanceOf(device *sysfs.Dir) string {
	if !strings.HasPrefix(filepath.Base(device.Path), "nbd") {
		return device.Text("diskseq")
	}
	var pid unix.Stat_t
	_ = unix.Stat(filepath.Join(device.Path, "pid"), &pid) // without a connection it stays 0, which no inode has
	return strconv.FormatUint(pid.Ino, 10)
}

// read returns the properties, or "" if there are none.
func (e udevEntry) read() string {
	text, _ := os.ReadFile(e.file)
	return string(text)
}

// publish replaces the properties, and has udev look at the device and its partitions.
// It sends no change event if nothing has changed. If it cannot write the properties, the device has none.
func (e udevEntry) publish(properties string, event uevent) error {
	if event == ueventChange && e.read() == properties {
		return nil
	}
	writeErr := e.write(properties)
	if writeErr != nil {
		_ = e.remove() // the old ones may have a link that now is a clone's too
	}
	sendErr := e.send(event)
	return errors.Join(writeErr, sendErr)
}

// write replaces the file in one step.
func (e udevEntry) write(properties string) error {
	if err := os.MkdirAll(filepath.Dir(e.file), 0o755); err != nil {
		return err
	}
	draft := e.file + ".new"
	if err := os.WriteFile(draft, []byte(properties), 0o644); err != nil {
		_ = os.Remove(draft) // if there is one
		return err
	}
	return os.Rename(draft, e.file)
}

// send starts with the disk, from which its partitions inherit. One that appears later has an event of its own.
func (e udevEntry) send(event uevent) error {
	if err := e.device.Write("uevent", string(event)); err != nil {
		return fmt.Errorf("send an event: %w", err)
	}
	for _, partition := range e.device.List("", filepath.Base(e.device.Path)+"p*") {
		_ = e.device.Write(partition+"/uevent", string(event)) // it may have just gone
	}
	return nil
}

// remove sends no event, as the kernel does when the device goes.
func (e udevEntry) remove() error { return removeIfThere(e.file) }

// dropStaleUdevEntries removes the entries of devices that have gone.
func dropStaleUdevEntries(root string) {
	for _, name := range sysfs.At(root).List(udevDir, "*") {
		device, _, _ := strings.Cut(name, ".")
		if filepath.Base(udevEntryOf(root, device).file) != name {
			_ = os.Remove(filepath.Join(root, udevDir, name)) // left behind, it matches no device
		}
	}
}
