package labtest

import (
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// ServeDHCP runs dnsmasq on the lab's bridge, until the test ends. It knows only the node.
func ServeDHCP(t testing.TB, options ...string) {
	t.Helper()
	server := Command(t, "dnsmasq", append(options, "--no-daemon", "--conf-file=/dev/null", "--port=0", "--interface=lab0",
		"--bind-interfaces", "--leasefile-ro", "--no-ping",
		"--dhcp-range=192.0.2.0,static", "--dhcp-host=52:54:00:00:00:04,192.0.2.4,leased",
		"--dhcp-option=option:mtu,9000")...)
	check.NoError(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	})
}
