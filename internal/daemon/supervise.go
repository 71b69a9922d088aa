package daemon

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// Our choices. A daemon that keeps dying is started once a second.
const (
	firstRestart = 50 * time.Millisecond
	slowRestart  = time.Second
)

// Exit codes of a daemon.
const (
	exitPanic = 2
	exitInUse = int(errcode.InUse) // it has found another daemon
)

// Supervise runs this program with args until that succeeds or ctx ends, and returns its last exit code.
// It restarts the program whenever it dies, unless it refuses to start the first time or finds another daemon.
// If resident is not nil, that deals with the other daemon instead.
func Supervise(ctx context.Context, args []string, resident *Resident, log zerolog.Logger) (int, error) {
	restarts := 0
	for {
		if resident != nil {
			if err := resident.awaitTurn(ctx, log); err != nil {
				return 0, err
			}
		}
		cmd := selfCommand(ctx, args)
		began := time.Now()
		err := cmd.Run()
		code := cmd.ProcessState.ExitCode()
		refused := restarts == 0 && code > 0 && code != exitPanic
		switch {
		case ctx.Err() != nil:
			return max(code, 0), nil
		case cmd.ProcessState == nil && restarts == 0:
			return 0, fmt.Errorf("start the daemon: %w", err)
		case resident != nil && code == exitInUse:
			ctxtime.Sleep(ctx, firstRestart)
			continue
		case code == 0 || code == exitInUse || refused:
			return code, nil
		}
		log.Error().Err(err).Msg("the daemon has died; starting it again")
		pause := firstRestart
		if restarts > 0 && time.Since(began) < slowRestart {
			pause = slowRestart
		}
		restarts++
		ctxtime.Sleep(ctx, pause)
	}
}

// selfCommand returns a command that runs this program, and that gets SIGTERM when ctx ends.
func selfCommand(ctx context.Context, args []string) *exec.Cmd {
	// That name still leads to the program when its file has been replaced.
	cmd := exec.CommandContext(ctx, "/proc/self/exe")
	cmd.Args = args
	cmd.Stderr = os.Stderr
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "NOTIFY_SOCKET=") })
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	return cmd
}

// SuperviseRoot repeats supervise for as long as there are sessions, and keeps every other daemon out meanwhile.
func SuperviseRoot(dir rundir.Dir, supervise func() error) error {
	lock, err := dir.LockRootSupervisor()
	if err != nil {
		return err
	}
	defer lock.Close()
	for {
		err := supervise()
		if !dir.HasSessions() {
			return err
		}
		time.Sleep(slowRestart)
	}
}
