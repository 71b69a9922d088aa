//go:build lab

package ib

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/localport/simport"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestDoctorAsksOpenSM(t *testing.T) {
	l := start(t, "-t 5")
	want := func(args string, code int, parts ...string) {
		t.Helper()
		cmd := l.command(append([]string{program}, strings.Fields(args+" --via sim:2")...)...)
		out, _ := cmd.CombinedOutput()
		for _, part := range parts {
			check.That(t, cmd.ProcessState.ExitCode() == code && strings.Contains(string(out), part),
				"%s: %v, want %d and %q:\n%s", args, cmd.ProcessState, code, part, out)
		}
	}
	want("identity", 0, netip.AddrFrom16(simport.GID(2)).StringExpanded())
	want("doctor", 0, "LID 1 answers sim:2", "a scan finds 5 paths")
	want("doctor id_ext=1,ioc_guid=2,service_id=3,dgid=fe80::99", 5, "path     failed", "gives no path")
	want("doctor id_ext=1,ioc_guid=2,service_id=3,pkey=8005,dgid="+simport.GID(3).String(), 3, "P_Key    failed")
}
