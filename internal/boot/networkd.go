package boot

import (
	"cmp"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"

	"github.com/srpinit/srpinit/internal/support/kernelargs"
)

// keepNetwork tells systemd-networkd not to take the addresses away from under the root, nor the members from a bond
// or a bridge. It takes a lease over.
func (b *Boot) keepNetwork() error {
	all, err := netlink.LinkList()
	for _, l := range all {
		if l.Attrs().MasterIndex != 0 {
			err = cmp.Or(writeNetworkd(l, "[Link]\nUnmanaged=yes\n"), err)
		}
	}
	for _, i := range b.interfaces {
		text := "[Network]\nKeepConfiguration=yes\n"
		if b.Net.IPs[i.word].DHCP {
			text += "DHCP=ipv4\n\n[DHCPv4]\nClientIdentifier=mac\n"
		}
		err = cmp.Or(writeNetworkd(i.link, text), err)
	}
	return err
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
