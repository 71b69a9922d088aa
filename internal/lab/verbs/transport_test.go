//go:build lab

package lab

import (
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/transporttest"
)

// TestVerbsTransport runs the tests of connection/verbs on the client's soft RoCE, without root.
// Their peer is srpinit's own RoCE, here.
func TestVerbsTransport(t *testing.T) {
	tests := filepath.Join(shared, "verbs.test")
	source, err := filepath.Abs("../../connection/verbs")
	check.NoError(t, err)
	run(t, "env", "CGO_ENABLED=1", "go", "test", "-C", source, "-c", "-tags", "verbs,lab", "-o", tests)
	startKernelRDMA(t)
	for _, local := range []string{"192.0.2.1", "2001:db8::1"} {
		e, err := roce.Open(netip.MustParseAddr(local), roce.Config{})
		check.NoError(t, err)
		t.Cleanup(func() { check.NoError(t, e.Close()) })
		transporttest.Serve(e.CM())
	}
	out := on(t, "client", `
		install -m 755 `+tests+` /tmp/verbs.test
		chmod 666 /dev/infiniband/rdma_cm /dev/infiniband/uverbs* # as udev would
		ulimit -l 32768
		setpriv --reuid=65534 /tmp/verbs.test -test.v -test.timeout 150s`)
	t.Log(out)
	check.That(t, !strings.Contains(out, "SKIP"), "a test was skipped")
}
