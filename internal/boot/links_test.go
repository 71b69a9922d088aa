package boot

import (
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// newInterface moves the test to a network namespace of its own, and makes an interface there.
func newInterface(t *testing.T) netlink.Link {
	t.Helper()
	runtime.LockOSThread() // for good, so that no other goroutine gets into the namespace
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		t.Skip("a network namespace needs root:", err)
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name = "eth0"
	link := netlink.NewVeth(attrs)
	link.PeerName = "peer"
	if err := netlink.LinkAdd(link); err != nil {
		t.Skip("the kernel has no veth:", err)
	}
	return link
}

func TestARefusedMTUIsOnlyAWarning(t *testing.T) {
	newInterface(t)
	b := &Boot{Plan: plan(t, "ip=eth0:dhcp")}
	ip := b.Net.IPs[0]
	ip.MTU = 1 << 20
	links, err := b.links(t.Context(), ip)
	check.NoError(t, err)
	check.Equal(t, links[0].Attrs().MTU, 1500)
	check.That(t, strings.Contains(strings.Join(b.warned, ""), "eth0 keeps its MTU"), "the warnings are %q", b.warned)
}

func TestTheGatewayMayLieOutsideThePrefix(t *testing.T) {
	link := newInterface(t)
	check.NoError(t, netlink.LinkSetUp(link))
	for _, address := range []string{"192.0.2.4::192.0.2.1:24", "192.0.2.5::198.51.100.1:32"} {
		ip := plan(t, "srp.target=h:1 ip="+address).Net.IPs[0]
		check.NoError(t, setAddress(link, ip))
		routes, err := netlink.RouteList(link, netlink.FAMILY_V4)
		check.NoError(t, err)
		found := slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.Gw.Equal(ip.Gateway.AsSlice()) })
		check.That(t, found, "%s gives the routes %v", address, routes)
	}
}
