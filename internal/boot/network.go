package boot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/u-root/u-root/pkg/dhclient"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/kernelargs"
	"github.com/srpinit/srpinit/internal/wire"
)

// configured is an interface that is up.
type configured struct {
	// word is the index of its ip=.
	word int
	link netlink.Link
}

// stragglerTime is our choice: how long the logins wait for interfaces that they may do without.
const stragglerTime = 5 * time.Second

// network brings the ip= words up together, and returns when the logins can start.
// It goes on with the rest until stop, which must be called.
func (b *Boot) network(ctx context.Context) (stop func(), err error) {
	if lo, err := netlink.LinkByName("lo"); err == nil {
		_ = netlink.LinkSetUp(lo) // nothing of ours needs it
	}
	var missing []int
	for word, ip := range b.Net.IPs {
		if !ip.Addresses() { // it may set the MTU for what lies on it, so it goes first
			if _, err := b.links(ctx, ip); err != nil {
				b.Log.Warn().Msg(wire.Line(fmt.Sprintf("ignoring the ip= of %s: %v", ip.Device, err)))
			}
		} else if !slices.ContainsFunc(b.interfaces, func(c configured) bool { return c.word == word }) {
			missing = append(missing, word)
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	var workers sync.WaitGroup
	stop = func() {
		cancel()
		workers.Wait()
	}
	results := make(chan error, len(missing))
	for _, word := range missing {
		workers.Go(func() { results <- b.await(ctx, func() error { return b.configure(ctx, word) }) })
	}
	var enough <-chan time.Time
	for range missing {
		if enough == nil && b.connected() {
			enough = time.After(stragglerTime)
		}
		select {
		case failure := <-results:
			err = errors.Join(err, failure)
		case <-enough:
			b.Log.Warn().Msg("continuing, although an interface is not up yet")
			return stop, nil
		}
	}
	if b.connected() {
		err = nil
	}
	return stop, err
}

// connected reports whether the network has given what the boot cannot do without.
func (b *Boot) connected() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return !b.requiresIP() || len(b.interfaces) > 0 && !b.awaitsRootPath()
}

func (b *Boot) configure(ctx context.Context, word int) error {
	ip := b.Net.IPs[word]
	links, err := b.links(ctx, ip)
	if err == nil && !ip.DHCP {
		err = setAddress(links[0], ip)
	}
	if err != nil {
		return fmt.Errorf("set the network up: %w", err)
	}
	live := slices.DeleteFunc(slices.Clone(links), func(l netlink.Link) bool {
		return sysfs.At(netClass, l.Attrs().Name).Text("carrier") != "1"
	})
	if len(live) == 0 {
		return errcode.Wrap(errcode.TimedOut, fmt.Errorf("%s has no link", linkNames(links, " or ")),
			"Check the cable and the switch port.")
	}
	link := live[0]
	if ip.DHCP {
		link, err = b.lease(ctx, live)
		if parents := vlanParents(live); err != nil && ip.Device == "" && len(parents) > 0 {
			link, err = b.lease(ctx, parents)
		}
		if err != nil {
			return err
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.interfaces = append(b.interfaces, configured{word, link})
	b.addRoutes(link)
	if err := setNameServers(dhclient.ResolvConfPath, slices.Concat(ip.DNS, b.Net.DNS), b.leased); err != nil {
		b.Log.Warn().Err(err).Msg("the name servers are not set")
	}
	if ip.Hostname != "" {
		return unix.Sethostname([]byte(ip.Hostname))
	}
	return nil
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func setAddress(link netlink.Link, ip kernelargs.IP) error {
	err := netlink.AddrReplace(link, &netlink.Addr{IPNet: ipNet(ip.Address), Flags: unix.IFA_F_NODAD})
	if err != nil || !ip.Gateway.IsValid() {
		return err
	}
	route := &netlink.Route{LinkIndex: link.Attrs().Index, Gw: ip.Gateway.AsSlice()}
	if !ip.Address.Contains(ip.Gateway) && !ip.Gateway.IsLinkLocalUnicast() { // as beside a /32
		route.SetFlag(netlink.FLAG_ONLINK)
	}
	return netlink.RouteReplace(route)
}

// addRoutes adds the rd.route= words that lead through link.
func (b *Boot) addRoutes(link netlink.Link) {
	for _, r := range b.Net.Routes {
		if r.Device != "" && !b.means(r.Device, link) {
			continue
		}
		err := netlink.RouteReplace(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: r.Gateway.AsSlice(), Dst: ipNet(r.To)})
		if err != nil && (r.Device != "" || len(b.Net.IPs) == 1) { // otherwise another interface may have the gateway
			b.Log.Warn().Err(err).Msgf("ignoring the route to %v", r.To)
		}
	}
}

// setNameServers replaces the name servers. After a lease, it adds to those of the lease.
func setNameServers(file string, addrs []netip.Addr, leased bool) error {
	addrs = slices.DeleteFunc(slices.Clone(addrs), netip.Addr.IsUnspecified)
	if len(addrs) == 0 {
		return nil
	}
	var lines []byte
	if leased {
		lines, _ = os.ReadFile(file) // the lease may have had none
	}
	for _, addr := range addrs {
		if line := fmt.Appendln(nil, "nameserver", addr); !bytes.Contains(lines, line) { // a resolver reads only three
			lines = append(lines, line...)
		}
	}
	if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
		return err
	}
	return os.WriteFile(file, lines, 0o644) //nolint:gosec // every program reads it
}

// addRXE puts soft RoCE on an interface, unless it has an RDMA device.
func (b *Boot) addRXE(ctx context.Context, name string, index int) error {
	device := fmt.Sprint("rxe", index)
	if sysfs.At("/sys/class/infiniband").Has(device) {
		return nil
	}
	links, err := b.links(ctx, kernelargs.IP{Device: name})
	if err == nil {
		err = kmod.Load(ctx, "rdma_rxe")
	}
	if err == nil {
		// Soft RoCE refuses a VLAN, but serves those of its interface.
		err = netlink.RdmaLinkAdd(device, "rxe", append(vlanParents(links), links[0])[0].Attrs().Name)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return errcode.Wrap(errcode.Failed, fmt.Errorf("add soft RoCE to %s: %w", name, err),
			"Check srp.rxe, and that the image has rdma_rxe.")
	}
	return nil
}

// vlanParents returns the interfaces that the VLANs among links lie on.
func vlanParents(links []netlink.Link) (parents []netlink.Link) {
	for _, l := range links {
		index := l.Attrs().ParentIndex
		known := slices.ContainsFunc(parents, func(p netlink.Link) bool { return p.Attrs().Index == index })
		if l.Type() != string(kernelargs.VLAN) || known {
			continue
		}
		if parent, err := netlink.LinkByIndex(index); err == nil {
			parents = append(parents, parent)
		}
	}
	return parents
}
