package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// acquire makes this process the one service of its directory, until it closes the result or dies.
// While a boot's supervisor lives, only its children may be that: any other's program may be on the root.
func (d Dir) acquire(forRoot bool) (io.Closer, error) {
	if pid := holder(d.rootLock()); pid != "" && !forRoot {
		return nil, attach.Fail(attach.InUse, fmt.Errorf("process %s supervises the service that carries the root", pid), "One service is enough for all.")
	}
	return acquire(d.lock())
}

func (d Dir) rootLock() string { return filepath.Join(string(d), "root.lock") }

// taken reports whether there is a service, or a boot's supervisor is about to restart one.
func (d Dir) taken() bool { return holder(d.lock()) != "" || holder(d.rootLock()) != "" }

// AcquireKeeper does the same for the one process that follows a config file.
func (d Dir) AcquireKeeper() (io.Closer, error) {
	if err := os.MkdirAll(string(d), 0o755); err != nil {
		return nil, d.explainFull(err)
	}
	lock, err := acquire(filepath.Join(string(d), "keeper.lock"))
	return lock, d.explainFull(err)
}

func acquire(path string) (io.Closer, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	err = unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	if errors.Is(err, unix.EAGAIN) {
		err = attach.Fail(attach.InUse, fmt.Errorf("another srpinit daemon, process %s, holds %s", holder(path), path),
			"`srpinit status` shows its sessions. One service is enough for all.")
	}
	if err == nil {
		err = writePID(f)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// writePID overwrites the predecessor's ID, which needs no new space. If a new file has none, its holder stays unknown.
func writePID(f *os.File) error {
	n, err := f.WriteAt(fmt.Appendln(nil, os.Getpid()), 0)
	if err != nil {
		n = 0
	}
	return f.Truncate(int64(n))
}

// holder returns the ID of the process that has the lock, or "" if none has.
func holder(path string) string {
	f, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer f.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, &lock) != nil || lock.Type == unix.F_UNLCK {
		return ""
	}
	return cmp.Or(sysfs.At(path).Text(""), "unknown")
}
