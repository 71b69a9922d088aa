// Package labtest runs commands for the tests that live inside `srplab run`.
package labtest

import (
	"context"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"
)

// Patience bounds every step, so that a dead guest fails a test instead of hanging it.
const Patience = 3 * time.Minute

// Dir returns the directory that both guests see. It is empty outside the lab.
func Dir() string { return os.Getenv("SRPLAB_DIR") }

// Command returns a command that runs in [Dir], for [Patience] at most.
func Command(t testing.TB, name string, args ...string) *exec.Cmd {
	return commandFor(t, Patience, name, args...)
}

func commandFor(t testing.TB, limit time.Duration, name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), limit) // not t's, which ends before clean-ups
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir = Dir()
	cmd.WaitDelay = time.Second
	return cmd
}

// Try returns a command's output and exit code.
func Try(t testing.TB, name string, args ...string) (string, int) {
	t.Helper()
	cmd := Command(t, name, args...)
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return string(out), cmd.ProcessState.ExitCode()
}

// Run returns the output of a command that must succeed.
func Run(t testing.TB, name string, args ...string) string {
	t.Helper()
	out, code := Try(t, name, args...)
	if code != 0 {
		t.Fatalf("%s %q: exit %d\n%s", name, args, code, out)
	}
	return out
}

// On runs a script in a guest, stopping at its first failure.
func On(t testing.TB, guest, script string) string {
	t.Helper()
	return Run(t, "srplab", "on", guest, "set -eo pipefail\n"+script)
}

// wrapped matches a line break of doctor's, with the indent after it.
var wrapped = regexp.MustCompile(`\n {6,}`)

// WantText fails the test unless out has all the parts. A part may span the lines of a wrapped message.
func WantText(t testing.TB, out string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(out, part) && !strings.Contains(wrapped.ReplaceAllString(out, " "), part) {
			t.Errorf("%q is missing from:\n%s", part, out)
		}
	}
}

// Await polls for a condition.
func Await(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for", what)
		}
	}
}
