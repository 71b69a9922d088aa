package health

import (
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestTooFewPathsDuringADrainAdvisesItsEnd(t *testing.T) {
	for minPaths, wantUp := range map[int]bool{4: false, 5: true} {
		h := fourPaths(t)
		h.Targets[0].MinPaths = minPaths
		h.drainHigh()
		findings := h.diagnose().Findings
		next := findings[slices.IndexFunc(findings, func(f Finding) bool { return f.Cause == CauseTooFewPaths })].Next
		check.That(t, strings.HasPrefix(next, "`srpinit login "+highGID+"`"), "got %s", next)
		check.Equal(t, strings.Contains(next, "`srpinit up`"), wantUp)
	}
}
