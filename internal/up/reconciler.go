// Package up makes a machine match a desired state, which is usually a config file.
// It does so once, for as long as it runs, or in reverse.
package up

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/linux/flock"
	"github.com/srpinit/srpinit/internal/resolve"
)

// Reconciler makes the machine match a desired state.
type Reconciler struct {
	Desired Desired
	// Config has the tunables. Its targets, mounts and rules are not used.
	Config config.Config
	// Root has sys and dev, and RunDir is the daemon's directory.
	Root, RunDir string
	// RootRunDir is that of root's daemon, if this process has another. A diagnosis reads the file's record there.
	RootRunDir string
	// NewHost returns the local ports as they are now. Its events go to log, in zerolog's JSON.
	NewHost func(log io.Writer) (*attach.Host, error)
	// Console takes that JSON.
	Console io.Writer

	// RequireAll waits for every path and LUN of a target, where otherwise one will do.
	RequireAll bool
	// ForgetLost has Up stop expecting the paths that it has brought up before, and cannot now.
	ForgetLost bool
	// Patient waits even after a refusal that a person must mend.
	Patient bool
	// Interrupt, if set, is closed by a signal. It ends the wait for a check of a file system, which no deadline does.
	Interrupt <-chan struct{}
	// Diagnosed, if set, gets the diagnosis that Up or Plan ends with.
	Diagnosed func(health.Report)
	// Outdated, if set, is called by Reconcile when an up has begun with another configuration. It must not block.
	Outdated func()
}

// Step is what has become of one target or mount, or would in a dry run.
type Step struct {
	// IsMount tells a mount, whose Name is its path, from a target.
	IsMount  bool
	Name     string
	Action   Action
	Optional bool
	// Source is a mount's source, or a target's addresses.
	Source  string
	Devices []string
	// Sessions is those of a target.
	Sessions []backend.Attachment
	// Errs says why it has failed or was skipped, or else what is missing from it.
	Errs []error
	// Degraded says that the diagnosis has found something missing from it, although it works.
	Degraded bool

	// short says that what is missing was required, and diagnosed that only the diagnosis has failed it.
	short, diagnosed bool
	// aside tells a step that takes something down, or is about one LUN or path, from the one for a target or mount.
	aside bool
	// session is the name of the one that it is about, if it logs out.
	session string
}

// title names the step in a message.
func (s Step) title() string {
	if s.IsMount {
		return "mount " + s.Name
	}
	return "target " + s.Name
}

// IsUp reports whether it is attached or mounted.
func (s Step) IsUp() bool { return s.Action == LogIn || s.Action == Mount || s.Action == Keep }

func (s Step) failed() bool { return s.Action == Fail }

// Action is a change, or the lack of one.
type Action string

// The actions.
const (
	LogIn   Action = "login"
	LogOut  Action = "logout"
	Mount   Action = "mount"
	Unmount Action = "unmount"
	Attach  Action = "attach"
	Retire  Action = "retire"
	Restore Action = "restore"
	Keep    Action = "keep"
	Skip    Action = "skip"
	Fail    Action = "fail"
)

// SuppressedIn returns the table of what operators have logged out beneath a daemon.
func SuppressedIn(runDir string) resolve.Suppressed {
	if runDir == "" {
		return ""
	}
	return resolve.Suppressed(filepath.Join(runDir, "held"))
}

// id names the state among those that are up. If it is suppressed, the whole state is down.
func (rc *Reconciler) id() string {
	return fmt.Sprintf("file-%.8x", sha256.Sum256([]byte(rc.Desired.Name)))
}

func (rc *Reconciler) log() *zerolog.Logger {
	return new(zerolog.New(rc.Console).Level(rc.Config.LogLevel).With().Timestamp().Logger())
}

// lockState locks the desired state. All who bring it up share the lock, so that down can wait for them.
func (rc *Reconciler) lockState(ctx context.Context, mode flock.Mode) (leave func(), err error) {
	return rc.lock(ctx, rc.id(), mode)
}

// lockStateForDown takes that lock alone, and asks those who are bringing the state up to stop.
func (rc *Reconciler) lockStateForDown(ctx context.Context) (leave func(), err error) {
	stopAsking, err := rc.lock(ctx, rc.id()+".down", flock.Exclusive)
	if err != nil {
		return nil, err
	}
	defer stopAsking()
	return rc.lockState(ctx, flock.Exclusive)
}

// downWaits reports whether a process is in lockStateForDown.
func (rc *Reconciler) downWaits() bool {
	once, cancel := context.WithCancel(context.Background())
	cancel()
	unlock, err := rc.lock(once, rc.id()+".down", flock.Shared)
	if err == nil {
		unlock()
	}
	return errors.Is(err, context.Canceled)
}

func (rc *Reconciler) lock(ctx context.Context, name string, mode flock.Mode) (unlock func(), err error) {
	unlock, err = flock.Lock(ctx, filepath.Join(rc.RunDir, "up", name+".lock"), mode)
	if err != nil && ctx.Err() != nil {
		err = errcode.Wrap(errcode.TimedOut, fmt.Errorf("wait for another up, down or daemon: %w", err),
			"It may be checking a file system, or be stuck on a disk whose path is down; see `srpinit status`.")
	}
	return unlock, err
}

func (rc *Reconciler) withHost(use func(*attach.Host) error) error {
	host, err := rc.NewHost(rc.Console)
	if err != nil {
		return err
	}
	defer host.Close()
	return use(host)
}
