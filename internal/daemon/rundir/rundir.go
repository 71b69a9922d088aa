// Package rundir is the daemon's directory: the names of its files, its locks, and the sessions' records.
package rundir

import (
	"os"
	"path/filepath"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Dir is where a daemon keeps its socket, lock, log and records. The empty Dir says that there can be no daemon.
type Dir string

// For returns the directory of this user's daemon on the machine at root.
func For(cfg config.Config, root string) Dir {
	userDir := os.Getenv("XDG_RUNTIME_DIR")
	switch {
	case cfg.Service.RunDir != "":
		return Dir(cfg.Service.RunDir)
	case os.Geteuid() == 0 || root != "/":
		return Dir(filepath.Join(root, "run/srpinit"))
	case userDir != "":
		return Dir(filepath.Join(userDir, "srpinit"))
	}
	return ""
}

func (d Dir) join(name string) string { return filepath.Join(string(d), name) }

// Socket returns the path of the control socket.
func (d Dir) Socket() string { return d.join("control.sock") }

// Log returns the path of the log of a daemon that a client has started.
func (d Dir) Log() string { return d.join("daemon.log") }

// Sessions returns the directory of the records.
func (d Dir) Sessions() string { return d.join("sessions") }

// IsolatedRoot returns the mount point of an isolated daemon's root directory.
func (d Dir) IsolatedRoot() string { return d.join("root") }

// IsIsolated reports whether the daemon is one that a boot has started, which sees only /dev, /proc, /sys and /run.
func (d Dir) IsIsolated() bool { return d != "" && sysfs.At(d.IsolatedRoot()).Has("") }

// Create makes the directory and that of the records, unless they exist.
func (d Dir) Create() error {
	if err := os.MkdirAll(string(d), 0o755); err != nil {
		return err
	}
	return os.MkdirAll(d.Sessions(), 0o700)
}
