package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

func (d Dir) root() string { return filepath.Join(string(d), "root") }

// isApart reports whether the service is one that a boot has started.
func (d Dir) isApart() bool { return d != "" && sysfs.At(d.root()).Has("") }

// prepareApart does the parts of a login that need this machine's files.
func (d Dir) prepareApart(ctx context.Context, targets []config.Target, w attach.Wish) ([]config.Target, error) {
	if w.Frontend == attach.Socket && !strings.HasPrefix(w.Socket, "/run/") {
		return nil, attach.Fail(attach.BadInput, errors.New("the service that carries the root sees no directory but /run"), "Put the socket there.")
	}
	targets = slices.Clone(targets)
	for i, t := range targets {
		if t.Host != "" {
			if addr, err := attach.Resolve(ctx, t.Host, false); err == nil { // or else the service reports that
				targets[i].Host = addr.String()
			}
		}
	}
	_, err := choose(ctx, w.Frontend, zerolog.Nop()) // for the modules
	return targets, err
}

// startApart starts cmd in a mount namespace whose root has only /dev, /proc, /sys and /run.
// Nothing that it needs is then moved or deleted with the initramfs, or lies on a disk that it serves.
func (d Dir) startApart(cmd *exec.Cmd) (err error) {
	var thread sync.WaitGroup
	thread.Go(func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		if err = isolate(d.root()); err != nil {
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
