package multipath

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// FailedPaths returns the devices beneath the map that it does not use, because their I/O or their checks have failed.
// It asks the kernel, which needs root, and waits for no I/O.
func (m Map) FailedPaths() ([]string, error) {
	status, err := m.read(unix.DM_NOFLUSH_FLAG)
	if err != nil {
		return nil, err
	}
	return m.failedIn(status.text), nil
}

// failedIn reads dm-multipath's status, in which each path is its device number followed by A or F.
func (m Map) failedIn(status string) []string {
	fields := strings.Fields(status)
	return slices.DeleteFunc(m.Paths(), func(path string) bool {
		i := slices.Index(fields, blockdev.Device{Root: m.Root, Path: path}.Sysfs().Text("dev"))
		return i < 0 || i+1 == len(fields) || fields[i+1] != "F"
	})
}
