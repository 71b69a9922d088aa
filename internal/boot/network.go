package boot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/u-root/u-root/pkg/dhclient"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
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
	for word, ip := range b.IPs {
		if (ip.DHCP || ip.Address.IsValid()) &&
			!slices.ContainsFunc(b.interfaces, func(c configured) bool { return c.word == word }) {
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
	if b.awaitsRootPath() {
		return false
	}
	return len(b.interfaces) > 0 || !slices.ContainsFunc(b.Entries(), func(e config.Entry) bool {
		return !e.Optional && !slices.ContainsFunc(e.Paths, func(t config.Target) bool { return !overIP(t) })
	})
}

// links returns the interfaces that ip may mean, switched on.
func (b *Boot) links(ip config.IP) (links []netlink.Link, err error) {
	all, err := netlink.LinkList()
	var names []string
	for _, l := range all {
		a := l.Attrs()
		if a.Flags&net.FlagLoopback == 0 {
			names = append(names, a.Name)
		}
		ethernet := l.Type() == "device" && a.EncapType == "ether"
		bootMAC := b.BootMAC == "" || b.BootMAC == a.HardwareAddr.String()
		if a.Name == ip.Device || ip.Device == "" && ethernet && bootMAC {
			links = append(links, l)
		}
	}
	if len(links) == 0 && err != nil {
		return nil, err
	}
	if len(links) == 0 {
		present := cmp.Or(strings.Join(names, ", "), "none")
		err := fmt.Errorf("there is no interface %s", cmp.Or(ip.Device, b.BootMAC, "for Ethernet"))
		return nil, errcode.Wrap(errcode.NotFound, err,
			fmt.Sprintf("There are: %s. Check ip=, and that the image has the adapter's module.", present))
	}
	if !ip.DHCP {
		links = links[:1]
	}
	for _, l := range links {
		if ip.MTU != 0 && l.Attrs().MTU != ip.MTU {
			err = errors.Join(err, netlink.LinkSetMTU(l, ip.MTU))
		}
		if l.Attrs().Flags&net.FlagUp == 0 {
			err = errors.Join(err, netlink.LinkSetUp(l))
		}
	}
	return links, err
}

func (b *Boot) configure(ctx context.Context, word int) error {
	ip := b.IPs[word]
	if strings.HasPrefix(ip.Device, "ib") && !sysfs.At("/sys/class/net").Has(ip.Device) {
		_ = kmod.Load(ctx, "ib_ipoib") // links says that the interface is missing
	}
	links, err := b.links(ip)
	if err == nil && !ip.DHCP {
		err = setAddress(links[0], ip)
	}
	if err != nil {
		return fmt.Errorf("set the network up: %w", err)
	}
	live := slices.DeleteFunc(slices.Clone(links), func(l netlink.Link) bool {
		return sysfs.At("/sys/class/net", l.Attrs().Name).Text("carrier") != "1"
	})
	if len(live) == 0 {
		return errcode.Wrap(errcode.TimedOut, fmt.Errorf("%s has no link", linkNames(links)),
			"Check the cable and the switch port.")
	}
	link := live[0]
	if ip.DHCP {
		link, err = b.lease(ctx, live)
		if err != nil {
			return err
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.interfaces = append(b.interfaces, configured{word, link})
	if ip.Hostname != "" {
		return unix.Sethostname([]byte(ip.Hostname))
	}
	return nil
}

func linkNames(links []netlink.Link) string {
	var names []string
	for _, l := range links {
		names = append(names, l.Attrs().Name)
	}
	return strings.Join(names, " or ")
}

func setAddress(link netlink.Link, ip config.IP) error {
	addr := ip.Address.Addr()
	err := netlink.AddrReplace(link, &netlink.Addr{
		IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(ip.Address.Bits(), addr.BitLen())},
		Flags: unix.IFA_F_NODAD,
	})
	if err == nil && ip.Gateway.IsValid() {
		err = netlink.RouteReplace(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: ip.Gateway.AsSlice()})
	}
	var servers []net.IP
	for _, server := range ip.DNS {
		servers = append(servers, server.AsSlice())
	}
	if err != nil || len(servers) == 0 {
		return err
	}
	if err := os.MkdirAll("/etc", 0o755); err != nil {
		return err
	}
	return dhclient.WriteDNSSettings(servers, nil, "", dhclient.ResolvConfPath)
}

// lease takes the first DHCP lease that comes, or the first with a root path if that is needed.
func (b *Boot) lease(ctx context.Context, links []netlink.Link) (netlink.Link, error) {
	const patience = 2 * time.Second
	ctx, cancel := context.WithCancel(ctx)
	results := dhclient.SendRequests(ctx, links, true, false, dhclient.Config{
		Timeout: patience, Retries: 2,
		Modifiers4: []dhcpv4.Modifier{dhcpv4.WithRequestedOptions(dhcpv4.OptionRootPath, dhcpv4.OptionInterfaceMTU,
			dhcpv4.OptionHostName)},
	}, patience)
	defer func() {
		cancel()
		for range results { //nolint:revive // it is closed when the requests have ended
		}
	}()
	err := errcode.Wrap(errcode.TimedOut, fmt.Errorf("no DHCP server answers on %s", linkNames(links)),
		"Check that the DHCP server knows this machine, or give a static ip=.")
	for r := range results {
		if r.Err == nil {
			err = b.accept(r.Lease)
			if err == nil {
				return r.Interface, nil
			}
		}
	}
	return nil, err
}

func (b *Boot) accept(lease dhclient.Lease) error {
	message, _ := lease.Message()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.awaitsRootPath() {
		if err := b.addRootPath(strings.TrimRight(cmp.Or(message.RootPath(), "none"), "\x00")); err != nil {
			return errcode.Wrap(errcode.NotFound, fmt.Errorf("the DHCP root path: %w", err),
				"Set option 17 on the server, or add srp.target=TARGET to the kernel command line.")
		}
	}
	if mtu, err := dhcpv4.GetUint16(dhcpv4.OptionInterfaceMTU, message.Options); err == nil && mtu >= 576 {
		_ = netlink.LinkSetMTU(lease.Link(), int(mtu)) // a smaller one works too
	}
	if name, _ := os.Hostname(); name == "(none)" || name == "" {
		if host, _, err := config.ParseHost(message.HostName()); err == nil {
			_ = unix.Sethostname([]byte(host))
		}
	}
	b.Log.Info().Str("interface", lease.Link().Attrs().Name).Stringer("address",
		message.YourIPAddr).Msg("got a DHCP lease")
	if err := os.MkdirAll("/etc", 0o755); err != nil {
		return err
	}
	return lease.Configure()
}

// addRXE puts soft RoCE on an interface, unless it has an RDMA device.
func addRXE(ctx context.Context, name string, index int) error {
	device := fmt.Sprint("rxe", index)
	if sysfs.At("/sys/class/infiniband").Has(device) {
		return nil
	}
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkSetUp(link)
	}
	if err == nil {
		err = kmod.Load(ctx, "rdma_rxe")
	}
	if err == nil {
		err = netlink.RdmaLinkAdd(device, "rxe", name)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return errcode.Wrap(errcode.Failed, fmt.Errorf("add soft RoCE to %s: %w", name, err),
			"Check srp.rxe, and that the image has rdma_rxe.")
	}
	return nil
}

// keepNetwork tells systemd-networkd not to take the addresses away from under the root. It takes a lease over.
func (b *Boot) keepNetwork() (err error) {
	const dir = "/run/systemd/network"
	for _, i := range b.interfaces {
		text := fmt.Sprintf("# The root file system is behind this interface.\n"+
			"[Match]\nMACAddress=%v\nType=!bridge bond vlan\n\n[Network]\nKeepConfiguration=yes\n",
			i.link.Attrs().HardwareAddr)
		if b.IPs[i.word].DHCP {
			text += "DHCP=ipv4\n\n[DHCPv4]\nClientIdentifier=mac\n"
		}
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
		path := fmt.Sprintf("%s/00-srpinit-%s.network", dir, i.link.Attrs().Name)
		writeErr := os.WriteFile(path, []byte(text), 0o644)
		err = cmp.Or(err, writeErr)
	}
	return err
}
