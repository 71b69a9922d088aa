package ibsrp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// AddTarget is one write to a port's add_target.
type AddTarget struct {
	Port   Port
	Line   string
	RDMACM bool
	// Trial is that of the [Request].
	Trial bool
}

// Path returns the attribute on the machine whose sys is in root.
func (w AddTarget) Path(root string) string {
	port := fmt.Sprintf("srp-%s-%d", w.Port.Device, w.Port.Number)
	return filepath.Join(root, "sys/class/infiniband_srp", port, "add_target")
}

// HelperName is the name under which this program must call [Helper].
// It does not contain the program's own, so that `pkill -9 -f srpinit` spares the helper.
const HelperName = "ib_srp-login"

// job is one message to the helper: a batch of commands, or else a login.
type job struct {
	AddTarget AddTarget
	Batch     *Batch
}

// outcome is what the helper says of a write. Both fields are zero if that has worked.
type outcome struct {
	Errno   unix.Errno
	Failure string
}

// Helper is a process that writes to add_target, for [Linux.AddTarget]. It also sends the commands of [Linux.Send].
//
// A signal or an exit during that write makes ib_srp free a channel whose query for a path is still under way.
// The answer, or the query's timeout, then crashes the kernel. So no signal reaches the write,
// and the helper outlives its parent if need be.
//
// Its input is a socket. Each message is a job in JSON, with two descriptors: the job's lock, and a socket
// for the outcome. The helper returns when its input and all writes have ended.
func Helper() {
	// Catch every signal. Ignoring them would disable the one that Store sends.
	signal.Notify(make(chan os.Signal, 1))
	_ = sysfs.At("/proc/self").Write("oom_score_adj", "-1000") // a container may forbid it
	leaveCgroup()
	var writes sync.WaitGroup
	defer writes.Wait()
	message, control := make([]byte, 16<<10), make([]byte, unix.CmsgSpace(2*4))
	for {
		n, controlLen, _, _, err := unix.Recvmsg(0, message, control, unix.MSG_CMSG_CLOEXEC)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		fds := descriptorsIn(control[:max(controlLen, 0)])
		var j job
		if err != nil || len(fds) != 2 || json.Unmarshal(message[:n], &j) != nil {
			return
		}
		serve := j.AddTarget.serve
		if j.Batch != nil {
			serve = j.Batch.serve
		}
		writes.Go(func() { serve(os.NewFile(uintptr(fds[0]), "lock"), os.NewFile(uintptr(fds[1]), "parent")) })
	}
}

func descriptorsIn(control []byte) []int {
	messages, err := unix.ParseSocketControlMessage(control)
	if err != nil || len(messages) == 0 {
		return nil
	}
	fds, _ := unix.ParseUnixRights(&messages[0])
	return fds
}

// serve makes the write. The parent ends its side of the socket when it has finished
// the login, has given up or has died. Then serve does whatever is left to do.
func (w AddTarget) serve(lock, parent *os.File) {
	defer parent.Close()
	defer lock.Close()
	alone, leave := context.WithCancel(context.Background())
	var reader sync.WaitGroup
	reader.Go(func() {
		defer leave()
		_, _ = io.Copy(io.Discard, parent)
	})

	failure := w.write(alone)
	var result outcome
	if errno, refused := failure.(unix.Errno); refused { //nolint:errorlint // a bare one is the write's own
		result.Errno = errno
	} else if failure != nil {
		result.Failure = failure.Error()
	}
	_ = json.NewEncoder(parent).Encode(result) // it may be gone
	reader.Wait()

	d := Driver{Root: "/", Kernel: Linux{}}
	if failure != nil {
		d.dropPending(w.Port)
		return
	}
	s, _ := d.FinishLogin(alone, w.Port) // there is nobody to tell
	if s.Name == "" || !w.Trial {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), finishTime)
	defer cancel()
	_ = d.Logout(ctx, s, true, new(Flushes)) // nothing has used its disks
}

// write writes the line to add_target. It ends early with ctx only where that does no harm.
func (w AddTarget) write(ctx context.Context) error {
	if w.RDMACM {
		return w.writeUntilConnected(ctx)
	}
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

// writeUntilConnected writes an RDMA-CM line, and interrupts the write if ctx ends before the first channel is up.
// A silent target would otherwise block the port for over a minute. RDMA CM cancels its own queries.
// But ib_srp keeps the channels that it has, so a login that is past its first goes on.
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
