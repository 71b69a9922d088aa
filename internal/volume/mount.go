package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/u-root/u-root/pkg/mount"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/kmod"
)

// ErrNoFileSystem says that a volume has none that srpinit can name.
var ErrNoFileSystem = errors.New("has no file system that srpinit knows")

// TypeFor returns the type of v's file system, unless m states it.
func (v Volume) TypeFor(m config.Mount) (string, error) {
	fsType, _, err := v.typeAndFlags(m)
	return fsType, err
}

func (v Volume) typeAndFlags(m config.Mount) (fsType string, flags uintptr, err error) {
	if m.Type != "" {
		return m.Type, 0, nil
	}
	c, err := v.probe()
	if err != nil || c.fsType != "" {
		return c.fsType, 0, err
	}
	fsType, flags, err = mount.FSFromBlock(filepath.Join(v.Root, v.Path))
	if err != nil {
		return "", 0, fmt.Errorf("%s %w", v.Path, ErrNoFileSystem)
	}
	return fsType, flags, nil
}

// Mount mounts v as m says, and makes the directory if need be. A disk that is read-only is mounted so.
func (v Volume) Mount(ctx context.Context, m config.Mount) error {
	fsType, implied, err := v.typeAndFlags(m)
	if err != nil {
		return err
	}
	m.Type = fsType
	flags, data := parseOptions(m.Options)
	flags |= implied
	if v.Disk.ReadOnly {
		flags |= unix.MS_RDONLY
	}
	if err := Need(ctx, m.Type); err != nil {
		return err
	}
	makeDir := func() error { return os.MkdirAll(m.Path, 0o755) }
	_, err = mount.Mount(filepath.Join(v.Root, v.Path), m.Path, m.Type, data, flags, makeDir)
	if errno, ok := errors.AsType[unix.Errno](err); ok && strings.HasPrefix(err.Error(), "mount ") {
		return fmt.Errorf("the kernel refuses %s as %s: %w", v.Path, m.Type, errno)
	}
	return err
}

// ClaimOtherPaths keeps v, which is a LUN or a partition, from being mounted through any other of the disks until the
// claims are released, and fails if it is. Only the kernel knows: no table shows a mount in another namespace, or one
// that was lazily unmounted.
func (v Volume) ClaimOtherPaths(disks []Disk, claims *blockdev.Claims) error {
	for _, d := range disks {
		if !d.mayBe(v.Disk) || d.Underlies(v.Device) {
			continue
		}
		other := d.Device
		if part, ok := (Volume{Device: other}).partitions()[v.Partition]; ok {
			other = part.Device
		}
		if err := claims.Add(other); err != nil {
			return fmt.Errorf("%s has another path, and %w", v.Path, err)
		}
	}
	return nil
}

// Need loads a file system's module. In an initramfs, the kernel has no helper to do it.
func Need(ctx context.Context, fsType string) error {
	if mount.FindFileSystem(fsType) == nil {
		return nil
	}
	return kmod.Load(ctx, cmp.Or(map[string]string{"ext2": "ext4", "ext3": "ext4"}[fsType], fsType))
}

// Readable returns the devices of a disk and its partitions that have a file system. It loads the module of each.
func Readable(ctx context.Context, disk blockdev.Device) (paths []string) {
	volumes := Volume{Device: disk}.partitions()
	if len(volumes) == 0 {
		volumes[0] = Volume{Device: disk}
	}
	for _, number := range slices.Sorted(maps.Keys(volumes)) {
		if fs, _ := volumes[number].probe(); fs.fsType != "" && Need(ctx, fs.fsType) == nil {
			paths = append(paths, volumes[number].Path)
		}
	}
	return paths
}

// Unmount unmounts path. With force, a file system that is busy leaves the tree all the same.
func Unmount(path string, force bool) error {
	err := mount.Unmount(Canonical(path), false, false)
	if force && errors.Is(err, unix.EBUSY) {
		err = mount.Unmount(Canonical(path), false, true)
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return err
}

// flagOptions is the options that mount(2) takes as flags, each with the one that takes it back.
var flagOptions = []struct {
	set, unset string
	flag       uintptr
}{
	{"ro", "rw", unix.MS_RDONLY},
	{"nosuid", "suid", unix.MS_NOSUID},
	{"nodev", "dev", unix.MS_NODEV},
	{"noexec", "exec", unix.MS_NOEXEC},
	{"sync", "async", unix.MS_SYNCHRONOUS},
	{"dirsync", "nodirsync", unix.MS_DIRSYNC},
	{"noatime", "atime", unix.MS_NOATIME},
	{"nodiratime", "diratime", unix.MS_NODIRATIME},
	{"relatime", "norelatime", unix.MS_RELATIME},
	{"strictatime", "nostrictatime", unix.MS_STRICTATIME},
	{"lazytime", "nolazytime", unix.MS_LAZYTIME},
	{"nosymfollow", "symfollow", unix.MS_NOSYMFOLLOW},
	{"iversion", "noiversion", unix.MS_I_VERSION},
	{"silent", "loud", unix.MS_SILENT},
}

// mountOnly is the options that mount(8) keeps from the kernel, with the flags that they imply.
var mountOnly = map[string]uintptr{
	"": 0, "defaults": 0, "auto": 0, "noauto": 0, "nofail": 0, "_netdev": 0, "comment": 0,
	"nouser": 0, "nousers": 0, "noowner": 0, "nogroup": 0,
	"owner": unix.MS_NOSUID | unix.MS_NODEV, "user": unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC,
	"group": unix.MS_NOSUID | unix.MS_NODEV, "users": unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC,
}

func parseOptions(options string) (flags uintptr, data string) {
	var rest []string
	for option := range strings.SplitSeq(options, ",") {
		implied, known := mountOnly[option]
		flags |= implied
		known = known || strings.HasPrefix(option, "comment=") || strings.HasPrefix(strings.ToLower(option), "x-")
		for _, o := range flagOptions {
			switch option {
			case o.set:
				flags, known = flags|o.flag, true
			case o.unset:
				flags, known = flags&^o.flag, true
			}
		}
		if !known {
			rest = append(rest, option)
		}
	}
	return flags, strings.Join(rest, ",")
}

// Table has the device of the topmost mount on each directory. For a mount without one, it has the type.
type Table map[string]string

// ReadTable returns the mounts of this process.
func ReadTable() (Table, error) {
	mounts, err := mountinfo.GetMounts(nil)
	table := make(Table)
	for _, m := range mounts {
		table[m.Mountpoint] = m.FSType
		if link, err := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", m.Major, m.Minor)); err == nil {
			table[m.Mountpoint] = "/dev/" + filepath.Base(link)
		} else if strings.HasPrefix(m.Source, "/dev/") { // Btrfs shows no device number
			table[m.Mountpoint] = Canonical(m.Source)
		}
	}
	return table, err
}

// At returns what is mounted on path, or "".
func (t Table) At(path string) string { return t[Canonical(path)] }

// Canonical resolves the links in as much of an absolute path as exists.
func Canonical(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return filepath.Join(Canonical(filepath.Dir(path)), filepath.Base(path))
}

// Below reports whether path is inside dir. Both are canonical.
func Below(path, dir string) bool { return strings.HasPrefix(path, dir+"/") }
