package daemon

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
)

// verbsProgram is the name of the build that has verbs.
const verbsProgram = "srpinit-verbs"

// YieldToVerbs replaces this process with srpinit-verbs, if dir has sessions that only that build can run.
// It returns nil if there is no need, or no such program. The takeover then says what is missing.
func YieldToVerbs(dir rundir.Dir) error {
	if verbs.Built || !dir.NeedsVerbs() {
		return nil
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	program := findVerbs(self)
	if program == "" {
		return nil
	}
	return fmt.Errorf("execute %s: %w", program, unix.Exec(program, os.Args, os.Environ()))
}

// findVerbs looks for that build beside self, and then in PATH. It returns "" if it finds none, or only self.
func findVerbs(self string) string {
	for _, name := range []string{filepath.Join(filepath.Dir(self), verbsProgram), verbsProgram} {
		program, err := exec.LookPath(name)
		if err != nil {
			continue
		}
		own, _ := os.Stat(self) // nil is the same as no file
		found, _ := os.Stat(program)
		if os.SameFile(own, found) {
			return ""
		}
		return program
	}
	return ""
}
