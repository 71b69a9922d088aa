package volume

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/blockdev"
)

// Map is a dm-multipath device.
type Map struct{ blockdev.Device }

// MapOn returns the one that has d as a path, if there is one.
func MapOn(d blockdev.Device) (Map, bool) {
	if found := mappers(d, "mpath-"); len(found) > 0 {
		return Map{found[0]}, true
	}
	return Map{}, false
}

// Name is that by which multipath knows it.
func (m Map) Name() string { return m.Sysfs().Text("dm/name") }

// Within reports whether all of its paths are among some devices.
func (m Map) Within(devices []string) bool {
	return !slices.ContainsFunc(m.Sysfs().List("slaves", "*"), func(name string) bool { return !slices.Contains(devices, "/dev/"+name) })
}

// Idle reports whether nothing has it open but its partitions, and nothing those.
func (m Map) Idle() bool {
	parts := mappers(m.Device, "part")
	isOpen := func(d blockdev.Device, expected int) bool {
		status, err := mapperCall(d, unix.DM_DEV_STATUS)
		return err != nil || int(status.Open_count) > expected
	}
	return !isOpen(m.Device, len(parts)) && !slices.ContainsFunc(parts, func(d blockdev.Device) bool { return isOpen(d, 0) })
}

// Remove does what `multipath -f` does. The kernel refuses to remove a device that is open.
func (m Map) Remove() error {
	for _, d := range append(mappers(m.Device, "part"), m.Device) {
		if _, err := mapperCall(d, unix.DM_DEV_REMOVE); err != nil {
			return fmt.Errorf("remove %s: %w", d.Path, err)
		}
	}
	return nil
}

// mapperCall names the device by its UUID, which unlike its number never passes to another.
func mapperCall(d blockdev.Device, request uintptr) (unix.DmIoctl, error) {
	call, dir := unix.DmIoctl{Version: [3]uint32{unix.DM_VERSION_MAJOR}, Data_size: unix.SizeofDmIoctl}, d.Sysfs()
	copy(call.Uuid[:len(call.Uuid)-1], dir.Text("dm/uuid"))
	control, err := os.OpenFile(filepath.Join(d.Root, "/dev/mapper/control"), os.O_RDWR, 0)
	if err != nil {
		return call, err
	}
	defer control.Close()
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, control.Fd(), request, uintptr(unsafe.Pointer(&call))); errno != 0 {
		return call, cmp.Or[error](dir.Err, errno)
	}
	return call, nil
}
