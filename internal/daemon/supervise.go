package daemon

import (
	"context"
	"io"
	"os/exec"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/attach"
)

// Our choices. A service that keeps dying is started once a second.
const (
	firstRestart = 50 * time.Millisecond
	slowRestart  = time.Second
)

// Supervise runs this program with args until that succeeds or ctx ends, and returns its last exit code.
// It restarts the program whenever it dies, unless it refuses to start the first time or finds another service.
func Supervise(ctx context.Context, args []string, stderr io.Writer, log zerolog.Logger) (int, error) {
	const goPanic = 2
	for restarts := 0; ; restarts++ {
		// That name still leads to the program when its file has been replaced.
		cmd := exec.CommandContext(ctx, "/proc/self/exe")
		cmd.Args, cmd.Stderr = args, stderr
		cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
		began := time.Now()
		err := cmd.Run()
		code := cmd.ProcessState.ExitCode()
		switch {
		case ctx.Err() != nil:
			return max(code, 0), nil
		case cmd.ProcessState == nil && restarts == 0:
			return 0, err
		case code == 0 || code == int(attach.InUse) || restarts == 0 && code > 0 && code != goPanic:
			return code, nil
		}
		log.Error().Err(err).Msg("the service has died; starting it again")
		pause := firstRestart
		if restarts > 0 && time.Since(began) < slowRestart {
			pause = slowRestart
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}
