package daemon

import (
	"context"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// turnPoll is our choice: how often a resident process looks whether the daemon that it has stopped is gone.
const turnPoll = 10 * time.Millisecond

// Resident is the supervisor that an administrator has started. Its child is to run the sessions, and so have the log.
//
// No client starts a daemon while it holds its lock. But one may have done so before, if only by a moment.
type Resident struct {
	Dir rundir.Dir
	// StandBy says that it has work of its own. So it waits for a daemon that it cannot replace, instead of failing.
	StandBy bool
}

// awaitTurn returns when no other daemon runs, or ctx ends.
func (r *Resident) awaitTurn(ctx context.Context, log zerolog.Logger) error {
	var other string // the last that was seen
	var stopped, said bool
	for r.Dir.Taken() && ctx.Err() == nil {
		pid := r.Dir.Daemon()
		pause := turnPoll
		switch {
		case !stopped && r.Dir.HasSessions() && r.Dir.Starter() != "" && r.isOnDemand(sysfs.At("/proc", pid)):
			// The up or login that has made them is about to judge them, and would find them reconnecting.
		case pid != other: // only a second look is believed, as a daemon writes its ID after it has the lock
			other, said = pid, false
			stopped = r.stop(pid)
			if stopped {
				log.Info().Str("pid", pid).Msg("taking over from the daemon that was started on demand")
			}
		case stopped:
		case !r.StandBy:
			return r.Dir.CheckFree()
		case !said:
			said = true
			r.logWait(pid, log)
		default:
			pause = slowRestart
		}
		ctxtime.Sleep(ctx, pause)
	}
	return nil
}

func (r *Resident) logWait(pid string, log zerolog.Logger) {
	if r.Dir.RootSupervisor() != "" {
		log.Info().Str("pid", pid).Str("log", r.Dir.Log()).Msg("the daemon of the boot runs the sessions")
		return
	}
	event := log.Warn().Str("pid", pid)
	if r.isOnDemand(sysfs.At("/proc", pid)) {
		event.Str("log", r.Dir.Log())
	}
	event.Msg("an earlier daemon keeps running the sessions; this one takes them over when that one stops")
}

// stop has another daemon hand its sessions off, if it may be replaced. It reports whether it has.
func (r *Resident) stop(pid string) bool {
	number, err := strconv.Atoi(pid)
	if err != nil || number <= 0 {
		return false
	}
	process, err := os.FindProcess(number) // from here on, the number cannot come to mean another process
	if err != nil {
		return false
	}
	defer process.Release() //nolint:errcheck // it only closes a descriptor
	return r.mayReplace(sysfs.At("/proc", pid)) && process.Signal(syscall.SIGTERM) == nil
}

// mayReplace reports whether the daemon with that directory in /proc must give way.
// None does if this program could not run its sessions.
//
// One that a client has started after this process does. An older one does only if this process has work of its own,
// and no socket is served: block devices wait through a change of daemons, but a socket's clients are cut off.
func (r *Resident) mayReplace(other *sysfs.Dir) bool {
	self := sysfs.At("/proc/self")
	if !r.isOnDemand(other) || network(other) != network(self) || !verbs.Built && r.Dir.NeedsVerbs() {
		return false
	}
	if startTime(other) >= startTime(self) {
		return true
	}
	records, err := r.Dir.Records()
	hasSocket := slices.ContainsFunc(records, func(record *api.Record) bool { return record.Socket != "" })
	return r.StandBy && err == nil && !hasSocket
}

// isOnDemand reports whether a process is a daemon that a client has started in this directory.
func (r *Resident) isOnDemand(process *sysfs.Dir) bool {
	args := strings.Split(process.Text("cmdline"), "\x00")
	return slices.Contains(args, "--on-demand") && slices.Contains(args, "run_dir="+string(r.Dir))
}

// network names a process's network namespace, or is empty if that cannot be read.
func network(process *sysfs.Dir) string {
	name, _ := os.Readlink(process.Path + "/ns/net")
	return name
}

// startTime returns when a process began, in ticks since the boot, or zero if that cannot be read.
func startTime(process *sysfs.Dir) uint64 {
	const index = 19 // proc_pid_stat(5): field 22, counted from the one after the name
	stat := process.Text("stat")
	fields := strings.Fields(stat[strings.LastIndex(stat, ")")+1:])
	if len(fields) <= index {
		return 0
	}
	ticks, _ := strconv.ParseUint(fields[index], 10, 64)
	return ticks
}

// givesWay reports whether a resident process is waiting to replace this daemon.
func (s *server) givesWay() bool { return s.onDemand && s.dir.Resident() != "" }
