package ibsrp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/sysfs"
)

// AddTarget is one write to a port's add_target.
type AddTarget struct {
	Port   Port
	Line   string
	RDMACM bool
}

// Path returns the attribute on the machine whose sys is in root.
func (w AddTarget) Path(root string) string {
	return filepath.Join(root, "sys/class/infiniband_srp", fmt.Sprintf("srp-%s-%d", w.Port.Device, w.Port.Number), "add_target")
}

// HelperName is the name under which this program must call [Helper].
// It does not contain the program's own, so that `pkill -9 -f srpinit` spares the helper.
const HelperName = "ib_srp-login"

// jobVariable has the helper's [AddTarget], in JSON.
const jobVariable = "ADD_TARGET"

// outcome is what the helper says of its write. Both fields are zero if that has worked.
type outcome struct {
	Errno   unix.Errno
	Failure string
}

// Helper is a process that makes one write to add_target, for [Linux.AddTarget].
//
// A signal or an exit during that write makes ib_srp free a channel whose query for a path is still
// under way. The answer, or the query's timeout, then crashes the kernel. So no signal reaches the
// write, and the helper outlives its parent if need be. It has inherited the port's lock.
//
// Its input ends when the parent has finished the login, has given up or has died.
func Helper() error {
	signal.Notify(make(chan os.Signal, 1))                     // catches all of them; to ignore them would disable Store's own
	_ = sysfs.At("/proc/self").Write("oom_score_adj", "-1000") // a container may forbid it
	var w AddTarget
	if err := json.Unmarshal([]byte(os.Getenv(jobVariable)), &w); err != nil {
		return err
	}
	alone, leave := context.WithCancel(context.Background())
	var reader sync.WaitGroup
	defer reader.Wait()
	reader.Go(func() {
		defer leave()
		_, _ = io.Copy(io.Discard, os.Stdin)
	})

	failure := w.write(alone)
	var result outcome
	if errno, refused := failure.(unix.Errno); refused { //nolint:errorlint // a bare one is the write's own
		result.Errno = errno
	} else if failure != nil {
		result.Failure = failure.Error()
	}
	_ = json.NewEncoder(os.Stdout).Encode(result) // the parent may be gone
	<-alone.Done()

	d := Driver{Root: "/", Kernel: Linux{}}
	if failure != nil {
		d.dropPending(w.Port)
		return nil
	}
	_, err := d.FinishLogin(alone, w.Port)
	return err
}

// write ends early with ctx only where that does no harm.
func (w AddTarget) write(ctx context.Context) error {
	if w.RDMACM {
		return w.writeUntilConnected(ctx)
	}
	leaveCgroup()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, before unix.Sigset_t
	for i := range all.Val {
		all.Val[i] = ^all.Val[i]
	}
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &all, &before); err != nil {
		return fmt.Errorf("block signals: %w", err)
	}
	defer unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) //nolint:errcheck // the same call has just worked
	return Linux{}.Store(context.WithoutCancel(ctx), w.Path("/"), w.Line)
}

// leaveCgroup moves this process to the root, as systemd kills all that is left in a unit's cgroup when the unit stops.
func leaveCgroup() {
	for _, root := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd"} {
		_ = sysfs.At(root).Write("cgroup.procs", "0") // a machine has only some of them, or none
	}
}

// writeUntilConnected frees the port from a silent target, which would keep it for over a minute. RDMA CM cancels
// its own queries. But ib_srp keeps the channels that it has, so a login that is past its first goes on.
func (w AddTarget) writeUntilConnected(ctx context.Context) error {
	before := len(connections(w.Port))
	writing, interrupt := context.WithCancel(context.WithoutCancel(ctx))
	defer interrupt()
	checked := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(checked)
		if len(connections(w.Port)) <= before+1 {
			interrupt()
		}
	})
	err := Linux{}.Store(writing, w.Path("/"), w.Line)
	if !stop() {
		<-checked
	}
	return err
}

// AddTarget implements Kernel, through [Helper].
func (Linux) AddTarget(ctx context.Context, w AddTarget, lock *os.File) (done func(), err error) {
	abandoned.reap()
	h, err := startHelper(w, lock)
	if err != nil {
		return nil, fmt.Errorf("start the process that logs in: %w", err)
	}
	defer h.out.Close()
	defer context.AfterFunc(ctx, func() { _ = h.out.SetReadDeadline(time.Now()) })()
	var result outcome
	err = json.NewDecoder(h.out).Decode(&result)
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		_ = h.in.Close()
		abandoned.add(h.Process)
		return nil, context.Cause(ctx)
	case err != nil:
		h.wait()
		return nil, fmt.Errorf("the process that logs in has ended with %v", h.ProcessState)
	case result.Errno != 0:
		h.wait()
		return nil, result.Errno
	case result.Failure != "":
		h.wait()
		return nil, errors.New(result.Failure)
	}
	return h.wait, nil
}

// helper is a running [Helper], and the parent's ends of its input and output.
type helper struct {
	*exec.Cmd
	in  io.WriteCloser
	out *os.File
}

func startHelper(w AddTarget, lock *os.File) (h helper, err error) {
	job, err := json.Marshal(w)
	if err != nil {
		return h, err
	}
	out, childOut, err := os.Pipe()
	if err != nil {
		return h, err
	}
	defer childOut.Close()
	h.out = out
	h.Cmd = &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{HelperName}, Env: []string{jobVariable + "=" + string(job)}, Dir: "/",
		Stdout: childOut, ExtraFiles: []*os.File{lock}, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	h.in, err = h.StdinPipe()
	if err == nil {
		err = h.Start()
	}
	if err != nil {
		_ = out.Close()
	}
	return h, err
}

func (h helper) wait() {
	_ = h.in.Close()
	_ = h.Wait() // its outcome is known
}

// abandoned is the helpers that nobody waits for. A daemon would collect them as zombies.
var abandoned processes

type processes struct {
	mu   sync.Mutex
	pids []int
}

func (p *processes) add(process *os.Process) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pids = append(p.pids, process.Pid)
	_ = process.Release()
}

func (p *processes) reap() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pids = slices.DeleteFunc(p.pids, func(pid int) bool {
		ended, _ := unix.Wait4(pid, nil, unix.WNOHANG, nil)
		return ended != 0
	})
}
