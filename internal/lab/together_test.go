//go:build lab

package lab

import (
	"fmt"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestEqualCommandsAtOnce(t *testing.T) {
	withEachDevice(t, func(t *testing.T, _ string) {
		t.Cleanup(func() { inClient(t, 0, "logout --all --force") })
		twice := func(args string) string {
			return on(t, "client", fmt.Sprintf("%s %s & %[1]s %[2]s; wait $!", clientProgram, args))
		}
		for range 2 {
			out := twice("login " + openTarget)
			check.That(t, strings.Count(out, "Already logged in") == 1, "got\n%s", out)
			twice("logout --all")
			wantNoDevice(t)
		}
	})
}

// A pulled cable on RoCE, as the kernel's idle session meets it.
func TestStatusFindsASilentTarget(t *testing.T) {
	startKernelRDMA(t)
	clientLogin(t, openTarget)
	inClient(t, 0, "status --check")
	filter(t, "udp dport 4791 drop")
	inClient(t, 1, "status --check --json", "is unreachable", "the target does not answer")
	heal(t)
	inClient(t, 0, "status --check")
	inClient(t, 0, "logout --all")
}
