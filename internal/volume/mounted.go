package volume

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Mounted is a file system in the table of mounts.
type Mounted struct {
	Path, Type, Source string
	// Device is such as /dev/dm-0. It is empty if the file system has none. Gone says that it has been removed.
	Device string
	Gone   bool
	// Stack is Device, and all the block devices beneath it.
	Stack    []string
	ReadOnly bool

	root string
	// options is the file system's own, which all its mounts share.
	options []string
	// remounted says that a mount of the file system is read-only, so that somebody may have made it so on purpose.
	remounted bool
}

// ReadMounts returns the topmost mount on each directory, on the machine whose proc and sys are in root.
// It touches no file system but those two.
func ReadMounts(root string) ([]Mounted, error) {
	f, err := os.Open(filepath.Join(root, "proc/self/mountinfo"))
	if err != nil {
		return nil, fmt.Errorf("read the table of mounts: %w", err)
	}
	defer f.Close()
	entries, err := mountinfo.GetMountsFromReader(f, nil)
	if err != nil {
		return nil, fmt.Errorf("read the table of mounts: %w", err)
	}
	top := make(map[string]*mountinfo.Info)
	readOnly := make(map[[2]int]bool)
	for _, entry := range entries {
		top[entry.Mountpoint] = entry
		if isReadOnly(entry) {
			readOnly[[2]int{entry.Major, entry.Minor}] = true
		}
	}
	var mounts []Mounted
	for _, entry := range entries {
		if top[entry.Mountpoint] == entry {
			m := newMounted(root, entry)
			m.remounted = readOnly[[2]int{entry.Major, entry.Minor}]
			mounts = append(mounts, m)
		}
	}
	return mounts, nil
}

func isReadOnly(entry *mountinfo.Info) bool { return strings.HasPrefix(entry.Options, "ro") }

func newMounted(root string, entry *mountinfo.Info) Mounted {
	m := Mounted{
		Path: entry.Mountpoint, Type: entry.FSType, Source: entry.Source,
		root: root, options: strings.Split(entry.VFSOptions, ","),
	}
	m.ReadOnly = isReadOnly(entry) || slices.Contains(m.options, "ro")
	var path string
	var err error
	switch {
	case entry.Major != 0:
		path, err = os.Readlink(filepath.Join(root, fmt.Sprintf("sys/dev/block/%d:%d", entry.Major, entry.Minor)))
	case strings.HasPrefix(entry.Source, "/dev/"): // Btrfs shows no device number
		path, err = filepath.EvalSymlinks(filepath.Join(root, entry.Source))
	default:
		return m
	}
	m.Gone = err != nil
	if !m.Gone {
		m.Device = "/dev/" + filepath.Base(path)
		for _, d := range (blockdev.Device{Root: root, Path: m.Device}).Foundation() {
			m.Stack = append(m.Stack, d.Path)
		}
	}
	return m
}

// writable is the file systems that make themselves read-only after errors. Others may never have been writable.
var writable = []string{"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "vfat", "exfat", "gfs2", "ocfs2"}

// Death says why the file system has stopped working, if the kernel shows that. It does not touch the file system.
// log returns the kernel's messages, oldest first.
func (m Mounted) Death(log func() []string) string {
	forced := slices.Contains(m.options, "ro") && !m.remounted && slices.Contains(writable, m.Type)
	switch {
	case slices.Contains(m.options, "shutdown"):
		return m.Type + " has shut down"
	case forced || slices.Contains(m.options, "emergency_ro"):
		return m.Type + " has become read-only after errors"
	case strings.HasPrefix(m.Type, "ext") && !m.ReadOnly && aborted(filepath.Base(m.Device), log()):
		return m.Type + " has aborted its journal after errors"
	}
	return ""
}

// aborted reports whether the journal on a device has been aborted since it was last mounted.
// ext4 itself does not notice that until the next write.
func aborted(device string, log []string) bool {
	own := "-fs (" + device + "): "
	for _, line := range slices.Backward(log) {
		if strings.Contains(line, own+"mounted filesystem") {
			return false
		}
		if strings.Contains(line, "Aborting journal on device "+device+"-") || strings.Contains(line, own+"shut down") {
			return true
		}
	}
	return false
}

// Probe is like [Mounted.Death], but asks the file system, for those that show a shutdown in no other way.
// The answer comes from memory, except that an ext4 that has had errors and still works may read the attributes of
// its root. So call it only while the disk does I/O.
func (m Mounted) Probe() string {
	var err error
	path := filepath.Join(m.root, m.Path)
	switch {
	case m.Type == "xfs":
		err = unix.Stat(path, new(unix.Stat_t))
	case sysfs.At(m.root, "sys/fs/ext4", filepath.Base(m.Device)).Number("errors_count") > 0:
		_, err = unix.Getxattr(path, "user.srpinit", nil)
	}
	if errors.Is(err, unix.EIO) {
		return m.Type + " has shut down"
	}
	return ""
}
