package daemon

import (
	"context"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
)

// Our choices. A service that keeps dying is started once a second.
const (
	firstRestart = 50 * time.Millisecond
	slowRestart  = time.Second
)

// Supervise runs this program with args until that succeeds or ctx ends, and returns its last exit code.
// It restarts the program whenever it dies, unless it refuses to start the first time or finds another service.
// With standBy, it waits for that one to leave instead.
func Supervise(ctx context.Context, dir rundir.Dir, args []string, standBy bool, log zerolog.Logger) (int, error) {
	const goPanic = 2
	for restarts := 0; ; restarts++ {
		for standBy && dir.Taken() && ctx.Err() == nil {
			sleep(ctx, slowRestart)
		}
		// That name still leads to the program when its file has been replaced.
		cmd := exec.CommandContext(ctx, "/proc/self/exe")
		cmd.Args, cmd.Stderr = args, os.Stderr
		cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "NOTIFY_SOCKET=") })
		cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
		began := time.Now()
		err := cmd.Run()
		code := cmd.ProcessState.ExitCode()
		switch {
		case ctx.Err() != nil:
			return max(code, 0), nil
		case cmd.ProcessState == nil && restarts == 0:
			return 0, err
		case standBy && code == int(errcode.InUse):
			sleep(ctx, firstRestart)
			continue
		case code == 0 || code == int(errcode.InUse) || restarts == 0 && code > 0 && code != goPanic:
			return code, nil
		}
		log.Error().Err(err).Msg("the service has died; starting it again")
		pause := firstRestart
		if restarts > 0 && time.Since(began) < slowRestart {
			pause = slowRestart
		}
		sleep(ctx, pause)
	}
}

// SuperviseRoot keeps every other service out, and repeats supervise for as long as there are sessions.
func SuperviseRoot(dir rundir.Dir, supervise func() error) error {
	lock, err := dir.LockRootSupervisor()
	if err != nil {
		return err
	}
	defer lock.Close()
	for err = supervise(); dir.HasSessions(); err = supervise() {
		time.Sleep(slowRestart)
	}
	return err
}

func sleep(ctx context.Context, pause time.Duration) {
	select {
	case <-time.After(pause):
	case <-ctx.Done():
	}
}
