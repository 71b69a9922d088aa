package boot

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/u-root/u-root/pkg/mount"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/errcode"
)

// InInitramfs reports whether the root is in memory, so that switching it deletes nothing else.
func InInitramfs() bool {
	inMemory, _ := mount.IsTmpRamfs("/")
	return inMemory
}

// MountSystem mounts those of /dev, /proc, /sys and /run that are not.
func MountSystem() (err error) {
	const plain = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	for _, m := range []struct {
		target, fsType string
		flags          uintptr
		options        string
	}{
		{"/dev", "devtmpfs", unix.MS_NOSUID, "mode=755"},
		{"/proc", "proc", plain, ""},
		{"/sys", "sysfs", plain, ""},
		{"/run", "tmpfs", unix.MS_NOSUID | unix.MS_NODEV, "mode=755"},
	} {
		_ = os.Mkdir(m.target, 0o755) // the mount says if it is missing
		if bare, _ := mount.SameFilesystem("/", m.target); bare {
			err = errors.Join(err, unix.Mount(m.fsType, m.target, m.fsType, m.flags, m.options))
		}
	}
	return err
}

// inits is where the kernel looks for one.
var inits = []string{"/sbin/init", "/etc/init", "/bin/init", "/bin/sh"}

// Inits returns the programs to try in the new root.
func (p *Plan) Inits() []string {
	if p.Init != "" {
		return []string{p.Init}
	}
	return inits
}

// findInit checks all that it can of the new root, as there is no way back from it.
func (p *Plan) findInit() (string, error) {
	for _, path := range p.Inits() {
		info, err := statInRoot(NewRoot, path)
		if err != nil || !info.Mode().IsRegular() || info.Mode()&0o111 == 0 {
			continue
		}
		for _, dir := range []string{"/dev", "/proc", "/sys", "/run"} {
			if err := os.MkdirAll(NewRoot+dir, 0o755); err != nil {
				return "", errcode.Wrap(errcode.Failed, fmt.Errorf("the root has no %s: %w", dir, err),
					"Make it, or add rw to the kernel command line.")
			}
		}
		return path, nil
	}
	return "", errcode.Wrap(errcode.NotFound, fmt.Errorf("the root has no program %s", strings.Join(p.Inits(), " or ")),
		"Check root= and init=.")
}

// SwitchRoot deletes the initramfs, and becomes the new root's init, with args. It returns only if that fails.
func (b *Boot) SwitchRoot(args []string) error {
	if !InInitramfs() { // u-root would delete whatever the root is
		return ErrStranded
	}
	init, err := b.findInit()
	if err != nil {
		return err
	}
	if err := b.keepNetwork(); err != nil {
		b.Log.Warn().Err(err).Msg("systemd-networkd may remove the address that the root file system needs")
	}
	b.Log.Info().Str("init", init).Msg("switching root")
	// u-root gives init neither arguments nor environment. Without a program, it returns in the new root.
	err = mount.SwitchRoot(NewRoot, "")
	if InInitramfs() {
		return err
	}
	err = unix.Exec(init, append([]string{init}, args...), os.Environ())
	unix.Sync()
	_ = unix.Mount("", "/", "", unix.MS_REMOUNT|unix.MS_RDONLY, "") // so that a reset leaves it clean
	return errcode.Wrap(errcode.Failed, fmt.Errorf("%w: %s: %w", ErrStranded, init, err),
		"Check that init is built for this machine and that the root has its interpreter. Check rootflags= too. "+
			"Then reset the machine.")
}

// ErrStranded says that another attempt is no use.
var ErrStranded = errors.New("the initramfs is gone, and init does not start")
