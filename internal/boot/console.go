package boot

import (
	"fmt"
	"io"
	"os"
	"os/exec"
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
			Path: shell, Args: []string{"sh"}, Env: append(os.Environ(), "PATH=/bin:/sbin:/usr/bin:/usr/sbin:/bbin"),
			Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, SysProcAttr: &syscall.SysProcAttr{Setsid: true, Setctty: true},
		}
		if err := cmd.Run(); cmd.ProcessState == nil {
			fmt.Fprintln(console, "srpinit: start the shell:", err)
			break
		}
		return
	}
	time.Sleep(time.Until(end))
}
