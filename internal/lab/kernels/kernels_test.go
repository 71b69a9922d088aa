//go:build lab

package kernels

import (
	"bytes"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// everywhere is the tests in internal/lab that depend on the kernel of the client or the node.
// The other smoke tests run srpinit on this machine, or not at all.
var everywhere = []string{
	"TestSmokeBootOnTheUserspacePath",
	"TestSmokeFailoverFencesAHeldWrite",
	"TestSmokeFileSystem",
	"TestSmokeKernelFrontend",
	"TestSmokeKernelInitiatorWithOldClass",
	"TestSmokeTakeover",

	"TestATakeoverLeavesAnotherNBDDeviceAlone",
	"TestAnNBDDeviceThatIsOpenAsItGetsItsSizeHasPartitions",
	"TestBootOnTheKernelPath",
	"TestForcedLogoutOfAMountedDisk",
	"TestLoginWhileUdevReadsTheNewDevices",
	"TestRescan",
	"TestTheDaemonInheritsNoDescriptor",
}

var onNewUblk = []string{
	"TestAKillDuringThePartitionScanOfUblk",
	"TestAKillDuringTheRemovalOfUblk",
	"TestAKillWhileTheKernelRemovesUblk",
	"TestTakeoverOfAFullUblkQueue",
	"TestUblkLoginGivesUpOnAnUnreadableDisk",
}

var kernelFault = regexp.MustCompile(`Oops|BUG:|Kernel panic|blocked for more`)

// Linux 6.12 is not here, because the suite in internal/lab runs on it.
func TestKernels(t *testing.T) {
	suite := filepath.Join(t.TempDir(), "lab.test")
	out, err := exec.CommandContext(t.Context(), "go", "test", "-tags", "lab", "-c", "-o", suite, "..").CombinedOutput()
	check.That(t, err == nil, "build the suite: %v\n%s", err, out)

	for _, kernel := range []struct {
		series, processors string
		tests              []string
		// maySkip matches the only tests that may be skipped.
		maySkip string
	}{
		{"5.10", "1", everywhere, "/ublk$"},
		{"6.1", "1", everywhere, "/ublk$"},
		{"7.3", "1", slices.Concat(everywhere, onNewUblk), "^$"},
		{"7.3", "2", []string{"TestChannelsOfAUblkDevice"}, "^$"},
	} {
		t.Run(kernel.series, func(t *testing.T) {
			t.Setenv("SRPLAB_CLIENT_CPUS", kernel.processors)
			log := runOn(t, kernel.series, suite, kernel.tests)
			for _, test := range kernel.tests {
				check.That(t, strings.Contains(log, "--- PASS: "+test+" "), "%s has not run", test)
			}
			for _, skipped := range regexp.MustCompile(`--- SKIP: (\S+)`).FindAllStringSubmatch(log, -1) {
				check.That(t, regexp.MustCompile(kernel.maySkip).MatchString(skipped[1]), "%s was skipped", skipped[1])
			}
			check.Equal(t, kernelFault.FindString(log), "")
		})
	}
}

// runOn runs some of the suite's tests in a lab of their own, and returns their output.
func runOn(t *testing.T, series, suite string, tests []string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), suite, "-test.v", "-test.timeout=20m",
		"-test.run=^("+strings.Join(tests, "|")+")$")
	cmd.Dir = ".."
	cmd.Env = append(os.Environ(), "SRPLAB_KERNEL="+series)
	var log bytes.Buffer
	cmd.Stdout = io.MultiWriter(&log, t.Output())
	cmd.Stderr = cmd.Stdout
	check.NoError(t, cmd.Run())
	return log.String()
}
