package multipath

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// FailedPaths returns the devices beneath the map that it does not use, because their I/O or their checks have failed.
// It asks the kernel, which needs root, and waits for no I/O.
func (m Map) FailedPaths() ([]string, error) {
	status, err := m.tableStatus()
	if err != nil {
		return nil, fmt.Errorf("read the state of %s: %w", m.Path, err)
	}
	return m.failedIn(status), nil
}

// failedIn reads dm-multipath's status, in which each path is its device number followed by A or F.
func (m Map) failedIn(status string) []string {
	fields := strings.Fields(status)
	return slices.DeleteFunc(m.Paths(), func(path string) bool {
		i := slices.Index(fields, blockdev.Device{Root: m.Root, Path: path}.Sysfs().Text("dev"))
		return i < 0 || i+1 == len(fields) || fields[i+1] != "F"
	})
}

// tableStatus returns the status of the map's one target, as `dmsetup status` prints it.
func (m Map) tableStatus() (string, error) {
	call := new(struct {
		unix.DmIoctl
		target unix.DmTargetSpec
		text   [16 << 10]byte // our choice: enough for several hundred paths
	})
	call.Version[0] = unix.DM_VERSION_MAJOR
	call.Data_size, call.Data_start = uint32(unsafe.Sizeof(*call)), unix.SizeofDmIoctl
	call.Flags = unix.DM_NOFLUSH_FLAG
	copy(call.Uuid[:len(call.Uuid)-1], m.Sysfs().Text("dm/uuid"))
	control, err := os.OpenFile(filepath.Join(m.Root, "/dev/mapper/control"), os.O_RDWR, 0)
	if err != nil {
		return "", err
	}
	defer control.Close()
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, control.Fd(), unix.DM_TABLE_STATUS, uintptr(unsafe.Pointer(call)))
	if errno != 0 {
		return "", errno
	}
	if call.Flags&unix.DM_BUFFER_FULL_FLAG != 0 {
		return "", errors.New("it has too many paths")
	}
	text, _, _ := bytes.Cut(call.text[:], []byte{0})
	return string(text), nil
}
