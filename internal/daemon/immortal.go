package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// startApart starts cmd in a mount namespace whose root has only /dev, /proc, /sys and /run.
// Nothing that it needs is then moved or deleted with the initramfs, or lies on a disk that it serves.
func (d Dir) startApart(cmd *exec.Cmd) (err error) {
	var thread sync.WaitGroup
	thread.Go(func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		if err = isolate(filepath.Join(string(d), "root")); err != nil {
			err = fmt.Errorf("give it a root of its own: %w", err)
			return
		}
		_ = unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0) // inherited, which saves it a second start
		err = cmd.Start()
	})
	thread.Wait()
	return err
}

func isolate(root string) error {
	err := os.MkdirAll(root, 0o755)
	if err = cmp.Or(err, unix.Unshare(unix.CLONE_NEWNS)); err == nil {
		err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
	}
	if err == nil {
		err = unix.Mount("srpinit", root, "tmpfs", unix.MS_NOSUID, "mode=755")
	}
	for _, dir := range []string{"/dev", "/proc", "/sys", "/run"} {
		if err == nil {
			err = errors.Join(os.Mkdir(root+dir, 0o755), unix.Mount(dir, root+dir, "", unix.MS_BIND, ""))
		}
	}
	// A mount on a directory of the initramfs would be detached when that is deleted. Its root cannot be.
	for _, step := range []func() error{
		func() error { return unix.Chdir(root) },
		func() error { return unix.Mount(".", "/", "", unix.MS_MOVE, "") },
		func() error { return unix.Chroot(".") },
	} {
		if err == nil {
			err = step()
		}
	}
	return err
}
