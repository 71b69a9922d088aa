package devmapper

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Call makes a device-mapper ioctl on the machine at root.
// It names the device by its UUID, which unlike its number never passes to another.
func Call(root, uuid string, request uintptr, flags uint32) (unix.DmIoctl, error) {
	call := unix.DmIoctl{Version: [3]uint32{unix.DM_VERSION_MAJOR}, Data_size: unix.SizeofDmIoctl, Flags: flags}
	copy(call.Uuid[:len(call.Uuid)-1], uuid)
	control, err := os.OpenFile(filepath.Join(root, "/dev/mapper/control"), os.O_RDWR, 0)
	if err != nil {
		return call, err
	}
	defer control.Close()
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, control.Fd(), request, uintptr(unsafe.Pointer(&call)))
	if errno != 0 {
		return call, errno
	}
	return call, nil
}

// Opened reports whether anything but the layers on it has l open. Only root can tell.
func (l Layer) Opened() bool {
	status, err := Call(l.Device.Root, l.UUID, unix.DM_DEV_STATUS, 0)
	return err == nil && int(status.Open_count) > len(l.holders())
}

// Remove removes l without a look at the disks. The kernel refuses while it is open.
func (l Layer) Remove() error { return l.remove(0) }

// RemoveOnceClosed has the kernel remove l as soon as nothing has it open.
func (l Layer) RemoveOnceClosed() error { return l.remove(unix.DM_DEFERRED_REMOVE) }

func (l Layer) remove(flags uint32) error {
	_, err := Call(l.Device.Root, l.UUID, unix.DM_DEV_REMOVE, flags)
	if errors.Is(err, unix.ENXIO) { // it has gone already
		return nil
	} else if err != nil {
		return fmt.Errorf("remove %v: %w", l, err)
	}
	l.removeNode()
	return nil
}

// removeNode removes what lvm and cryptsetup make where there is no udev. It would lead to the next device that gets
// l's number.
func (l Layer) removeNode() {
	node := filepath.Join(l.Device.Root, "/dev/mapper", l.Name)
	if info, err := os.Lstat(node); err != nil || info.Mode()&fs.ModeDevice == 0 {
		return
	}
	_ = os.Remove(node) // the next activation replaces what stays
	if group, volume, ok := SplitName(l.Name); ok && l.IsLogical() {
		link := filepath.Join(l.Device.Root, "/dev", group, volume)
		if target, _ := os.Readlink(link); filepath.Base(target) == l.Name {
			_ = os.Remove(link)
			_ = os.Remove(filepath.Dir(link)) // if it is empty
		}
	}
}
