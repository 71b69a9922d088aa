package boot

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Shell returns the image's, or "".
func Shell() string {
	for _, name := range []string{"/bin/sh", "/bin/defaultsh", "/bbin/gosh"} {
		if _, err := exec.LookPath(name); err == nil {
			return name
		}
	}
	return ""
}

// LeaveConsole is for a uinit that is about to exit. It leads the console's session, so its exit would hang up
// the descriptors that u-root's init has already opened for its shell.
func LeaveConsole() {
	if leader, _ := unix.Getsid(0); leader == os.Getpid() && os.Getppid() == 1 {
		signal.Ignore(syscall.SIGHUP)
		_ = unix.IoctlSetInt(0, unix.TIOCNOTTY, 0) // it fails if there is no console
	}
}

// awaitConsole waits until a serial console has sent what was written, as a new kernel would discard that.
// Unlike tcdrain, it gives up on a console that flow control has stopped.
func awaitConsole() {
	const patience = 2 * time.Second
	for end := time.Now().Add(patience); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		if unsent, err := unix.IoctlGetUint32(unix.Stderr, unix.TIOCOUTQ); err != nil || unsent == 0 {
			return
		}
	}
}

// Pause waits before another attempt. If the image has a shell and somebody presses Enter meanwhile, it runs that.
func Pause(console io.Writer, pause time.Duration) {
	shell, end := Shell(), time.Now().Add(pause)
	if shell == "" {
		fmt.Fprintf(console, "Trying again in %v.\n", pause)
	} else {
		fmt.Fprintf(console, "Press Enter for a shell; leave it to try again. Otherwise trying again in %v.\n", pause)
	}
	for shell != "" && time.Now().Before(end) {
		if n, _ := unix.Poll([]unix.PollFd{{Fd: 0, Events: unix.POLLIN}}, int(time.Until(end).Milliseconds())+1); n < 1 {
			continue
		}
		if n, _ := os.Stdin.Read(make([]byte, 256)); n == 0 { // there is no console
			break
		}
		cmd := &exec.Cmd{
			Path: shell, Args: []string{shell}, Env: append(os.Environ(), "PATH=/bin:/sbin:/usr/bin:/usr/sbin:/bbin"),
			Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
			SysProcAttr: &syscall.SysProcAttr{Setsid: true, Setctty: true},
		}
		err := cmd.Run()
		if cmd.ProcessState == nil {
			fmt.Fprintln(console, "srpinit: start the shell:", err)
			break
		}
		return
	}
	time.Sleep(time.Until(end))
}
