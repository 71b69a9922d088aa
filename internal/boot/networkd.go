package boot

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/srpinit/srpinit/internal/support/kernelargs"
)

// keepNetwork protects the interfaces that the boot has set up.
func (b *Boot) keepNetwork() error {
	err := keepMembers()
	for _, i := range b.interfaces {
		err = cmp.Or(keepAddresses(i.link, b.Net.IPs[i.word].DHCP), err)
	}
	return err
}

// KeepForeignNetwork protects the interfaces that the initramfs has set up, if a target needs them.
// An address that the command line does not state counts as leased.
func (b *Boot) KeepForeignNetwork() error {
	if !b.NeedsIP() {
		return nil
	}
	all, err := netlink.LinkList()
	for _, link := range all {
		addrs, failure := netlink.AddrList(link, netlink.FAMILY_ALL)
		err = cmp.Or(err, failure)
		addrs = slices.DeleteFunc(addrs, func(a netlink.Addr) bool { return !a.IP.IsGlobalUnicast() })
		if len(addrs) > 0 {
			err = cmp.Or(err, keepAddresses(link, slices.ContainsFunc(addrs, b.isLeased)))
		}
	}
	return cmp.Or(err, keepMembers())
}

func (b *Boot) isLeased(a netlink.Addr) bool {
	addr, isIPv4 := netip.AddrFromSlice(a.IP.To4())
	return isIPv4 && !slices.Contains(b.static, addr)
}

// keepMembers tells systemd-networkd not to take the members from a bond or a bridge.
func keepMembers() error {
	all, err := netlink.LinkList()
	for _, l := range all {
		if l.Attrs().MasterIndex != 0 {
			err = cmp.Or(writeNetworkd(l, "[Link]\nUnmanaged=yes\n"), err)
		}
	}
	return err
}

// keepAddresses tells systemd-networkd not to take the addresses away from under the root. It takes a lease over.
func keepAddresses(link netlink.Link, leased bool) error {
	text := "[Network]\nKeepConfiguration=yes\n"
	if leased {
		text += "DHCP=ipv4\n\n[DHCPv4]\nClientIdentifier=mac\n"
	}
	return writeNetworkd(link, text)
}

// writeNetworkd matches an adapter by its address, because udev may rename it.
func writeNetworkd(link netlink.Link, settings string) error {
	const dir = "/run/systemd/network"
	attrs := link.Attrs()
	match := fmt.Sprintf("MACAddress=%v\nType=!bridge bond vlan", attrs.HardwareAddr)
	if _, stacked := linkModules[kernelargs.LinkKind(link.Type())]; stacked {
		match = "Name=" + attrs.Name
	} else if attrs.MasterIndex != 0 && len(attrs.PermHWAddr) > 0 { // a bond changes the other
		match = "PermanentMACAddress=" + attrs.PermHWAddr.String()
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	text := "# The root file system is behind this interface.\n[Match]\n" + match + "\n\n" + settings
	return os.WriteFile(fmt.Sprintf("%s/00-srpinit-%s.network", dir, attrs.Name), []byte(text), 0o644)
}
