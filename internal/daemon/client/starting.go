package client

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// Our choices.
const (
	// startTime is how long a client waits for a `srpinit daemon` to take its lock.
	startTime = 5 * time.Second
	// startTicks is how much earlier than the client such a process may have begun. A tick is 10 ms.
	startTicks = 500
)

// forkedOnly is the kernel's PF_FORKNOEXEC: the process has yet to run a program of its own.
const forkedOnly = 0x40

// process is what /proc says of one.
type process struct {
	args          []string
	state, parent string
	flags, began  uint64
}

// readProcess reads a directory of /proc. It fails if the process has gone.
func readProcess(dir *sysfs.Dir) (p process, ok bool) {
	const state, parent, flags, began = 0, 1, 6, 19 // proc_pid_stat(5), counted from the field after the name
	stat := dir.Text("stat")
	fields := strings.Fields(stat[strings.LastIndex(stat, ")")+1:])
	if len(fields) <= began {
		return process{}, false
	}
	p.state, p.parent = fields[state], fields[parent]
	p.flags, _ = strconv.ParseUint(fields[flags], 10, 64) // the kernel writes numbers
	p.began, _ = strconv.ParseUint(fields[began], 10, 64)
	p.args = strings.Split(dir.Text("cmdline"), "\x00")
	return p, true
}

// mayBecomeResident reports whether p could be a `srpinit daemon` that was started along with self.
func (p process) mayBecomeResident(self process) bool {
	if p.began+startTicks < self.began {
		return false
	}
	if p.flags&forkedOnly != 0 || p.args[0] == "" { // the shell has yet to run the command, or is doing so now
		return p.parent == self.parent && (p.state == "R" || p.state == "D")
	}
	onlySessions := slices.Contains(p.args, "--unsupervised") || slices.Contains(p.args, "--on-demand") ||
		slices.Contains(p.args, "--for-root")
	return filepath.Base(p.args[0]) == filepath.Base(self.args[0]) && slices.Contains(p.args, "daemon") && !onlySessions
}

// awaitStarting gives a `srpinit daemon` that has only just been started the time to take its lock.
// In `srpinit daemon & srpinit up`, the second command is often the faster one.
func (c Client) awaitStarting(ctx context.Context) {
	self, ok := readProcess(sysfs.At("/proc/self"))
	if !ok {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, startTime)
	defer cancel()
	pids := sysfs.At("/proc").List("", "[0-9]*")
	for ctx.Err() == nil && c.Dir.Resident() == "" {
		pids = slices.DeleteFunc(pids, func(pid string) bool { return !c.isStarting(pid, self) })
		if len(pids) == 0 {
			return
		}
		ctxtime.Sleep(ctx, startPoll)
	}
}

// isStarting reports whether another process may yet take the resident's lock.
// It must have this one's working directory, which also shows that it is the same user's.
func (c Client) isStarting(pid string, self process) bool {
	dir := sysfs.At("/proc", pid)
	if pid == strconv.Itoa(os.Getpid()) || linkTarget(dir.Path+"/cwd") != linkTarget("/proc/self/cwd") {
		return false
	}
	servesAnother := func(fd string) bool {
		file := linkTarget(dir.Path + "/fd/" + fd)
		return filepath.Ext(file) == ".lock" && filepath.Dir(file) != string(c.Dir)
	}
	p, ok := readProcess(dir)
	return ok && p.mayBecomeResident(self) && !slices.ContainsFunc(dir.List("fd", "*"), servesAnother)
}

// linkTarget returns where a symbolic link leads, or "" if that cannot be read.
func linkTarget(path string) string {
	target, _ := os.Readlink(path)
	return target
}
