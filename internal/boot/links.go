package boot

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/kernelargs"
	"github.com/srpinit/srpinit/internal/wire"
)

const netClass = "/sys/class/net"

// links returns the interfaces that ip may mean, switched on.
func (b *Boot) links(ctx context.Context, ip kernelargs.IP) ([]netlink.Link, error) {
	b.linking.Lock()
	defer b.linking.Unlock()
	if ip.Device != "" {
		return b.prepareAny(ctx, []string{ip.Device}, ip)
	}
	devices, adapters, err := b.candidates(ctx)
	if err != nil {
		return nil, err
	}
	links, err := b.prepareAny(ctx, devices, ip)
	if err != nil && !slices.Equal(devices, adapters) {
		b.warnOnce(fmt.Sprintf("using the adapters themselves: %v", err))
		return b.prepareAny(ctx, adapters, ip)
	}
	return links, err
}

// prepareAny fails only if no device works. For a static address, it stops at the first that does.
func (b *Boot) prepareAny(ctx context.Context, devices []string, ip kernelargs.IP) (links []netlink.Link, err error) {
	for _, device := range devices {
		link, failure := b.prepare(ctx, device, ip)
		if failure != nil {
			err = errors.Join(err, failure)
			continue
		}
		links = append(links, link)
		if !ip.DHCP {
			break
		}
	}
	if len(links) == 0 {
		return nil, err
	}
	return links, nil
}

// prepare finds or makes an interface, gives it the MTU and the MAC of ip, and switches it on.
func (b *Boot) prepare(ctx context.Context, device string, ip kernelargs.IP) (netlink.Link, error) {
	link, err := b.find(ctx, device)
	if err == nil {
		err = b.tune(link, device, ip)
	}
	if err == nil {
		err = netlink.LinkSetUp(link)
	}
	if err != nil {
		return nil, err
	}
	return netlink.LinkByIndex(link.Attrs().Index)
}

func (b *Boot) tune(link netlink.Link, device string, ip kernelargs.IP) error {
	if ip.MAC != nil && !bytes.Equal(ip.MAC, link.Attrs().HardwareAddr) {
		if err := netlink.LinkSetHardwareAddr(link, ip.MAC); err != nil {
			return fmt.Errorf("give %s the address %v: %w", device, ip.MAC, err)
		}
	}
	b.tryMTU(link, ip.MTU)
	return nil
}

// tryMTU only warns of an MTU that the interface refuses, as a smaller one works too. It needs b.linking held.
func (b *Boot) tryMTU(link netlink.Link, mtu int) {
	if mtu == 0 {
		return
	}
	if err := setMTU(link, mtu); err != nil {
		b.warnOnce(fmt.Sprintf("%s keeps its MTU: %v", link.Attrs().Name, err))
	}
}

// setMTU first raises the MTU of the interfaces that would limit it. A bond does that by itself.
func setMTU(link netlink.Link, mtu int) error {
	all, err := netlink.LinkList()
	for _, l := range all {
		parent := link.Type() == string(kernelargs.VLAN) && l.Attrs().Index == link.Attrs().ParentIndex
		port := link.Type() == string(kernelargs.Bridge) && l.Attrs().MasterIndex == link.Attrs().Index
		if (parent || port) && l.Attrs().MTU < mtu {
			err = cmp.Or(err, setMTU(l, mtu))
		}
	}
	if err != nil {
		return err
	}
	if err := netlink.LinkSetMTU(link, mtu); err != nil {
		return fmt.Errorf("give %s the MTU %d: %w", link.Attrs().Name, mtu, err)
	}
	return nil
}

// find returns the interface that a word means. It makes or renames the interface if the command line says so.
func (b *Boot) find(ctx context.Context, device string) (netlink.Link, error) {
	if l, defined := b.Net.Link(device); defined {
		return b.build(ctx, l)
	}
	if b.Net.IsIPoIB(device) && !sysfs.At("/sys/module").Has("ib_ipoib") {
		_ = kmod.Load(ctx, "ib_ipoib") // the search says that the interface is missing
	}
	all, err := netlink.LinkList()
	i := slices.IndexFunc(all, func(l netlink.Link) bool { return b.means(device, l) })
	if i < 0 {
		if addr := b.Net.AddrOf(device); addr != nil {
			device = "with the address " + addr.String()
		}
		return nil, cmp.Or(err, missing(device, all))
	}
	link := all[i]
	if _, named := b.Net.Names[device]; !named || link.Attrs().Name == device {
		return link, nil
	}
	if err := rename(link, device); err != nil { // the boot knows it by its address
		b.warnOnce(fmt.Sprintf("%s keeps its name, although ifname= calls it %s: %v", link.Attrs().Name, device, err))
	}
	return netlink.LinkByIndex(link.Attrs().Index)
}

// warnOnce needs b.linking held.
func (b *Boot) warnOnce(text string) {
	if !slices.Contains(b.warned, text) {
		b.warned = append(b.warned, text)
		b.Log.Warn().Msg(wire.Line(text))
	}
}

func rename(link netlink.Link, name string) error {
	if sysfs.At(netClass).Has(name) {
		return errors.New("another interface has that name")
	}
	if err := netlink.LinkSetDown(link); err != nil { // older kernels rename no other
		return err
	}
	err := netlink.LinkSetName(link, name)
	if link.Attrs().Flags&net.FlagUp != 0 {
		err = errors.Join(err, netlink.LinkSetUp(link))
	}
	return err
}

// means reports whether a word's device is that interface.
func (b *Boot) means(device string, l netlink.Link) bool {
	addr := b.Net.AddrOf(device)
	if addr == nil {
		return l.Attrs().Name == device
	}
	// Bonds, bridges and VLANs borrow addresses, and a bond changes those of its members.
	return (isEthernet(l) || l.Type() == "ipoib") && bytes.HasSuffix(ownAddr(l), addr)
}

func isEthernet(l netlink.Link) bool { return l.Type() == "device" && l.Attrs().EncapType == "ether" }

func ownAddr(l netlink.Link) net.HardwareAddr {
	if addr := l.Attrs().PermHWAddr; len(addr) > 0 {
		return addr
	}
	return l.Attrs().HardwareAddr
}

func missing(what string, all []netlink.Link) error {
	present := slices.DeleteFunc(slices.Clone(all), func(l netlink.Link) bool {
		return l.Attrs().Flags&net.FlagLoopback != 0
	})
	return errcode.Wrap(errcode.NotFound, fmt.Errorf("there is no interface %s", what),
		fmt.Sprintf("There are: %s. Check ip=, and that the image has the adapter's module.",
			cmp.Or(linkNames(present, ", "), "none")))
}

func linkNames(links []netlink.Link, separator string) string {
	var names []string
	for _, l := range links {
		names = append(names, l.Attrs().Name)
	}
	return strings.Join(names, separator)
}

// candidates returns the devices for an ip= that names none: each Ethernet adapter, or only that of BOOTIF=.
// What the command line builds on an adapter takes its place, unless another ip= has that.
// adapters has them without that replacement.
func (b *Boot) candidates(ctx context.Context) (devices, adapters []string, err error) {
	if b.Net.BootAddr != nil {
		if _, err := b.find(ctx, kernelargs.BootIf); err != nil {
			return nil, nil, err
		}
	}
	all, err := netlink.LinkList()
	for _, l := range all {
		if b.Net.BootAddr == nil && !isEthernet(l) || b.Net.BootAddr != nil && !b.means(kernelargs.BootIf, l) {
			continue
		}
		name := l.Attrs().Name
		for given := range b.Net.Names {
			if b.means(given, l) {
				name = given
			}
		}
		adapters = append(adapters, name)
		for _, device := range b.Net.Tops(name, func(device string) bool { return b.means(device, l) }) {
			if !slices.Contains(devices, device) {
				devices = append(devices, device)
			}
		}
	}
	if len(devices) == 0 {
		return nil, nil, cmp.Or(err, missing("for Ethernet", all))
	}
	return devices, adapters, nil
}
