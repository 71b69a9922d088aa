//go:build lab

package verbs

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
)

// driversVariable names the directory that has siw.
const driversVariable = "SRPLAB_DRIVERS"

// lab is one boot of the guests. The end of a test's name chooses it.
type lab string

const (
	onInfiniBand lab = ""
	onRoCE       lab = "OnRoCE"
	// onIWARP starts as onRoCE does. Its tests replace adapters.
	onIWARP lab = "OnIWARP"
)

func labOf(test string) lab {
	for _, l := range []lab{onRoCE, onIWARP} {
		if strings.HasSuffix(test, string(l)) {
			return l
		}
	}
	return onInfiniBand
}

func (l lab) has(test string) bool { return labOf(test) == l }

// TestMain runs this binary again in each lab that the selected tests need. They share it, so none is parallel.
func TestMain(m *testing.M) {
	flag.Parse()
	var err error
	switch {
	case flagValue("test.list") != "":
		m.Run()
	case labtest.Dir() == "":
		err = runInLabs()
	default:
		if err = setUp(); err == nil {
			m.Run()
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

func flagValue(name string) string { return flag.Lookup(name).Value.String() }

// selected returns the names of the tests and benchmarks that the flags ask for.
func selected() ([]string, error) {
	all, err := labtest.Output(os.Args[0], "-test.list", ".")
	return slices.DeleteFunc(strings.Fields(all), func(name string) bool {
		if strings.HasPrefix(name, "Benchmark") {
			return !labtest.SelectedBenchmark(name)
		}
		return !labtest.Selected(name) || labtest.Skipped(name)
	}), err
}

func runInLabs() error {
	names, err := selected()
	if err != nil {
		return err
	}
	if err := prepare(names); err != nil {
		return err
	}
	return errors.Join(onInfiniBand.run("--ib", names), onRoCE.run("--client", names), onIWARP.run("--client", names))
}

// prepare gets what the tests need from the network, which the labs have not.
func prepare(tests []string) error {
	if os.Geteuid() != 0 {
		return errors.New("the lab needs root, for its network namespace")
	}
	if err := os.Unsetenv("SRPLAB_KERNEL"); err != nil { // the adapters are built only for the default one
		return err
	}
	if _, err := labtest.Output("sh", "-ec", "./setup; go mod download"); err != nil {
		return err
	}
	if !slices.ContainsFunc(tests, onIWARP.has) {
		return nil
	}
	drivers, err := labtest.Output("../iwarp/setup")
	if err != nil {
		return err
	}
	return os.Setenv(driversVariable, drivers)
}

// run boots the lab with an option of `srplab run`, if it has any of the tests.
func (l lab) run(option string, tests []string) error {
	if !slices.ContainsFunc(tests, l.has) {
		return nil
	}
	others := slices.DeleteFunc(slices.Clone(tests), l.has)
	skip := "^(" + strings.Join(others, "|") + ")$"
	if also := flagValue("test.skip"); also != "" {
		skip += "|" + also
	}
	args := slices.Concat([]string{"run", option}, os.Args, []string{"-test.skip", skip})
	cmd := exec.CommandContext(context.Background(), "../srplab", args...)
	cmd.Env = append(os.Environ(), "SRPLAB_CLIENT_CARDS=2")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("srplab run %s: %w", option, err)
	}
	return nil
}

// setUp gives the client its adapters and srpinit-verbs.
func setUp() error {
	if os.Getenv("SOFTIB") == "" {
		if err := addRoCEPorts(); err != nil {
			return err
		}
	}
	return install(program, withVerbs, "build", module+"/cmd/srpinit")
}
