package report

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
)

// Command is a program whose output is a part. As a process of its own, it can hang or crash without harm.
type Command struct {
	// Path is the program, or empty to look for Args[0] in PATH.
	Path string
	Args []string
	// Judges says that its exit code is a verdict on the machine. So it has failed only if it prints nothing.
	Judges bool
}

// Part returns a part that has the command's output under name, and its error output, if any, under name.stderr.
func (c Command) Part(name, about string) Part {
	return Part{name, about, func(ctx context.Context, out *files) error {
		var stdout, stderr tail
		err := c.run(ctx, &stdout, &stderr)
		if len(stdout.kept) > 0 || err == nil {
			out.add(name, stdout.kept)
		}
		if len(stderr.kept) > 0 {
			out.add(name+".stderr", stderr.kept)
		}
		exit, exited := errors.AsType[*exec.ExitError](err)
		switch {
		case !exited:
			return err
		case c.Judges && exit.Exited() && len(stdout.kept) > 0 && ctx.Err() == nil:
			return nil
		case len(stderr.kept) == 0:
			return err
		}
		return fmt.Errorf("%w: %.300s", err, cause(stderr.kept))
	}}
}

func (c Command) run(ctx context.Context, stdout, stderr *tail) error {
	program := c.Path
	if program == "" {
		program = c.Args[0]
	}
	cmd := exec.CommandContext(ctx, program)
	cmd.Args = c.Args
	cmd.Stdout, cmd.Stderr = stdout, stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) } // so that doctor logs out
	cmd.WaitDelay = lastWords / 2
	return cmd.Run()
}

// cause returns the last line of an error output that is not indented, as srpinit's next steps are.
func cause(stderr []byte) (last string) {
	for line := range bytes.Lines(stderr) {
		text := strings.TrimRight(string(line), " \n")
		if text != "" && text[0] != ' ' {
			last = strings.TrimPrefix(text, "srpinit: ")
		}
	}
	return last
}
