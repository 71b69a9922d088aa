package rundir

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// These are open file description locks. flock(2) would not exclude a released daemon.
const (
	daemonLock     = "daemon.lock"
	rootLock       = "root.lock"
	reconcilerLock = "keeper.lock"
	starterLock    = "starter.lock"
)

// UnknownOwner stands for the process ID of a lock's owner that had no space to write it.
const UnknownOwner = "unknown"

// LockDaemon makes this process the one daemon of the directory, until it closes the result or dies.
// While a boot's supervisor lives, only its children may be that, and they set forRoot.
// Any other daemon's program might be on the root file system that it serves.
func (d Dir) LockDaemon(forRoot bool) (io.Closer, error) {
	if pid := d.RootSupervisor(); pid != "" && !forRoot {
		return nil, errRootSupervised(pid)
	}
	return acquire(d.join(daemonLock))
}

// LockRootSupervisor makes this process the one supervisor of the daemon that serves the root file system.
func (d Dir) LockRootSupervisor() (io.Closer, error) { return acquire(d.join(rootLock)) }

// LockReconciler makes this process the one that keeps the machine matching a config file.
func (d Dir) LockReconciler() (io.Closer, error) {
	if err := os.MkdirAll(string(d), 0o755); err != nil {
		return nil, d.ExplainFull(err)
	}
	lock, err := acquire(d.join(reconcilerLock))
	return lock, d.ExplainFull(err)
}

// LockStarter marks this process as the command that has started a daemon on demand, and is still using it.
func (d Dir) LockStarter() (io.Closer, error) { return acquire(d.join(starterLock)) }

// Starter returns the process ID of that command, or "" if it has ended.
func (d Dir) Starter() string { return lockOwner(d.join(starterLock)) }

// Daemon returns the process ID of the daemon, or "" if there is none.
func (d Dir) Daemon() string { return lockOwner(d.join(daemonLock)) }

// RootSupervisor returns the process ID of a boot's supervisor, or "" if there is none.
func (d Dir) RootSupervisor() string { return lockOwner(d.join(rootLock)) }

// Resident returns the process ID of the `srpinit daemon` that an administrator has started, or "" if there is none.
// It follows the config file, and keeps a daemon running as its child.
func (d Dir) Resident() string { return lockOwner(d.join(reconcilerLock)) }

// Taken reports whether there is a daemon, or a boot's supervisor is about to restart one.
func (d Dir) Taken() bool { return d.Daemon() != "" || d.RootSupervisor() != "" }

// CheckFree fails if [Dir.Taken], and names the process.
func (d Dir) CheckFree() error {
	if pid := d.RootSupervisor(); pid != "" {
		return errRootSupervised(pid)
	}
	if pid := d.Daemon(); pid != "" {
		return errHeld(d.join(daemonLock), pid)
	}
	return nil
}

func errRootSupervised(pid string) error {
	err := fmt.Errorf("process %s supervises the daemon that serves the root file system", pid)
	return errcode.Wrap(errcode.InUse, err, "One daemon serves all sessions, so you need no other.")
}

func errHeld(lock, pid string) error {
	err := fmt.Errorf("another srpinit daemon, process %s, holds %s", pid, lock)
	return errcode.Wrap(errcode.InUse, err,
		"`srpinit status` shows its sessions. One daemon serves all sessions, so you need no other.")
}

// acquire locks a file without waiting, and writes this process's ID to it.
func acquire(path string) (io.Closer, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := lockFile(f); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func lockFile(f *os.File) error {
	err := unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	if errors.Is(err, unix.EAGAIN) {
		return errHeld(f.Name(), lockOwner(f.Name()))
	}
	if err != nil {
		return err
	}
	return writePID(f)
}

// writePID overwrites the predecessor's ID, which needs no new space. If a new file has none, it stays empty.
func writePID(f *os.File) error {
	n, err := f.WriteAt(fmt.Appendln(nil, os.Getpid()), 0)
	if err != nil {
		n = 0
	}
	return f.Truncate(int64(n))
}

// lockOwner returns the ID of the process that has a lock, or "" if none has.
func lockOwner(path string) string {
	f, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer f.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	err = unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, &lock)
	if err != nil || lock.Type == unix.F_UNLCK {
		return ""
	}
	if pid := sysfs.At(path).Text(""); pid != "" {
		return pid
	}
	return UnknownOwner
}
