package client

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/driver"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
)

// prepareIsolated does the parts of a login that need files which an isolated daemon cannot see.
// It loads the frontend's module, and returns the targets with their host names resolved.
func prepareIsolated(ctx context.Context, targets []config.Target, how backend.AttachOptions) ([]config.Target, error) {
	if how.Frontend == backend.Socket && !strings.HasPrefix(how.Socket, "/run/") {
		err := errors.New("the daemon that serves the root file system sees no directory but /run")
		return nil, errcode.Wrap(errcode.BadInput, err, "Put the socket there.")
	}
	targets = slices.Clone(targets)
	for i, t := range targets {
		if t.Host == "" {
			continue
		}
		addr, err := localport.LookUp(ctx, t.Host, false)
		if err == nil { // otherwise the daemon reports the name
			targets[i].Host = addr.String()
		}
	}
	_, err := driver.Load(ctx, how.Frontend, zerolog.Nop())
	return targets, err
}

// startIsolated starts cmd in a mount namespace whose root has only /dev, /proc, /sys and /run.
// Nothing that it needs is then moved or deleted with the initramfs, or lies on a disk that it serves.
func startIsolated(cmd *exec.Cmd, root string) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so that the isolated thread ends with the goroutine
		if err := isolate(root); err != nil {
			result <- fmt.Errorf("give the daemon its own root directory: %w", err)
			return
		}
		_ = unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0) // the daemon inherits it, which saves it an exec
		result <- cmd.Start()
	}()
	return <-result
}

// isolate moves the calling thread to a new mount namespace, with a tmpfs as its root. It mounts that at root first.
func isolate(root string) error {
	if err := os.MkdirAll(root, 0o755); err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make the mounts private: %w", err)
	}
	if err := unix.Mount("srpinit", root, "tmpfs", unix.MS_NOSUID, "mode=755"); err != nil {
		return fmt.Errorf("mount a tmpfs on %s: %w", root, err)
	}
	for _, dir := range []string{"/dev", "/proc", "/sys", "/run"} {
		if err := os.Mkdir(root+dir, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(dir, root+dir, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("bind %s: %w", dir, err)
		}
	}
	// A mount on a directory of the initramfs is detached when that directory is deleted. One on / is not.
	if err := unix.Chdir(root); err != nil {
		return fmt.Errorf("enter %s: %w", root, err)
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move %s to /: %w", root, err)
	}
	if err := unix.Chroot("."); err != nil {
		return fmt.Errorf("change the root: %w", err)
	}
	return nil
}
