package labtest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
)

// Enter starts the test binary again under `SRPLAB run OPTION`, where srplab is the path of that script.
// Before that, prepare may use the network, which the lab has not, and change the environment.
//
// It succeeds only in the second run, and then returns the path of a new build of srpinit in [Dir].
func Enter(srplab, option string, prepare func() error) (program string, err error) {
	if os.Geteuid() != 0 {
		return "", errors.New("the lab needs root, for its network namespace")
	}
	if Dir() != "" {
		program = filepath.Join(Dir(), "srpinit")
		_, err = Output("go", "build", "-o", program, "github.com/srpinit/srpinit/cmd/srpinit")
		return program, err
	}
	flag.Parse()
	if _, err := Output("go", "mod", "download"); err != nil { // a boot image needs u-root's builder
		return "", err
	}
	if err := prepare(); err != nil {
		return "", err
	}
	return "", syscall.Exec(srplab, append([]string{"srplab", "run", option}, os.Args...), os.Environ())
}

// Output runs a command for a TestMain, with no time limit and without cgo. It returns the trimmed standard output.
func Output(name string, args ...string) (string, error) {
	cmd := exec.CommandContext(context.Background(), name, args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %q: %w\n%s%s", name, args, err, out, stderr.String())
	}
	return strings.TrimSpace(string(out)), nil
}

// Selected reports whether -test.run selects any of these top-level tests. The flags must have been parsed.
func Selected(tests ...string) bool {
	return slices.ContainsFunc(tests, func(test string) bool { return matches("test.run", test) })
}

// SelectedBenchmark reports whether -test.bench selects a top-level benchmark.
func SelectedBenchmark(name string) bool {
	return flag.Lookup("test.bench").Value.String() != "" && matches("test.bench", name)
}

// Skipped reports whether -test.skip leaves out the whole of a top-level test.
func Skipped(test string) bool {
	pattern := flag.Lookup("test.skip").Value.String()
	return pattern != "" && !strings.Contains(pattern, "/") && matches("test.skip", test)
}

func matches(flagName, test string) bool {
	pattern, _, _ := strings.Cut(flag.Lookup(flagName).Value.String(), "/")
	found, _ := regexp.MatchString(pattern, test) // the package testing reports a bad pattern
	return found
}
