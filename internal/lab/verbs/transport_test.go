//go:build lab

package verbs

import (
	"net/netip"
	"strings"
	"testing"

	ownroce "github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/transporttest"
)

// TestTransportOnRoCE runs the tests of connection/verbs on the client's soft RoCE, without root.
// Their peer is srpinit's own RoCE, here.
func TestTransportOnRoCE(t *testing.T) {
	begin(t)
	check.NoError(t, install("transport.test", withVerbs, "test", "-c", "-tags", "verbs,lab", module+"/connection/verbs"))
	for _, local := range []string{"192.0.2.1", "2001:db8::1"} {
		e, err := ownroce.Open(netip.MustParseAddr(local), ownroce.Config{})
		check.NoError(t, err)
		t.Cleanup(func() { check.NoError(t, e.Close()) })
		transporttest.Serve(e.CM())
	}
	out := on(t, "client", "ulimit -l 32768; "+string(dropRoot)+"transport.test -test.v -test.timeout 150s")
	t.Log(out)
	check.That(t, !strings.Contains(out, "SKIP"), "a test was skipped")
}
