//go:build lab

package stock

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// The lab's names.
const (
	targetGUID = "505400fffe000002"
	nodeGUID   = "505400fffe000004"
	// The target's second InfiniBand port, and its cable. OpenSM runs behind the first.
	highGID   = "fe80000000000000505400fffe000102"
	highCable = "12"
	// openTarget is the target on Ethernet.
	openTarget = "192.0.2.2:5555"
	nodeIP     = "ip=192.0.2.4:::24::eth0:none:9000"
	lun0WWID   = "naa.60014055b1ab00000000000000000000"
)

// fabric is what connects the node to the target.
type fabric int

const (
	ethernet fabric = iota
	infiniBand
)

var (
	prepare  = flag.String("prepare", "", "build the tests' files in this `directory`, and start no lab")
	prepared = flag.String("prepared", "", "take the tests' files from this `directory`, as -prepare has left them")
)

// inLab calls build on this machine. It then starts a lab, and runs the test again inside it, where it calls boot.
// The files that build has kept are then in [labtest.Dir]. Only a top-level test may call it.
func inLab(t *testing.T, f fabric, build func(s system), boot func()) {
	t.Helper()
	check.That(t, os.Geteuid() == 0, "the lab needs root, for its namespaces")
	if labtest.Dir() != "" {
		labtest.Run(t, "cp", "-r", filepath.Join(*prepared, t.Name())+"/.", ".")
		boot()
		return
	}
	dir := *prepared
	if dir == "" {
		dir = *prepare
		if dir == "" {
			dir = t.TempDir()
		}
		build(newSystem(t, filepath.Join(dir, t.Name())))
	}
	if *prepare == "" {
		startLab(t, f, dir)
	}
}

func startLab(t *testing.T, f fabric, dir string) {
	t.Helper()
	dir, err := filepath.Abs(dir)
	check.NoError(t, err)
	args := []string{"run"}
	if f == infiniBand {
		args = append(args, "--ib")
	}
	_, subtests, _ := strings.Cut(flag.Lookup("test.run").Value.String(), "/")
	args = append(args, os.Args[0], "-test.run", "^"+t.Name()+"$/"+subtests, "-prepared", dir)
	if testing.Verbose() {
		args = append(args, "-test.v")
	}
	lab := exec.CommandContext(t.Context(), "../srplab", args...)
	lab.Stdout = t.Output()
	lab.Stderr = lab.Stdout
	check.NoError(t, lab.Run())
}

// outside runs a command on this machine, which may outlast [labtest.Patience]. It returns the standard output.
func outside(t *testing.T, name string, args ...string) string {
	t.Helper()
	var complaints strings.Builder
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	check.That(t, err == nil, "%s %q: %v\n%s%s", name, args, err, out, &complaints)
	return strings.TrimSpace(string(out))
}

// dropSessions makes the target forget the sessions of a node that has gone without a logout.
func dropSessions(t *testing.T) {
	t.Helper()
	labtest.On(t, "target", `for port in /sys/kernel/config/target/srpt/*/tpgt_1; do
		if grep -q 1 $port/enable; then echo 0 >$port/enable; echo 1 >$port/enable; fi; done`)
}
