package kernelargs

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// Network is what a command line says of the network.
type Network struct {
	// IPs has no ip=off. A word with a device and no address only switches that device on.
	IPs []IP
	// Off says that there was an ip=off.
	Off bool
	// Links has each one after those that it lies on.
	Links  []Link
	Routes []Route
	DNS    []netip.Addr
	// Names is what the ifname= words call the interfaces with those hardware addresses.
	Names map[string]net.HardwareAddr
	// BootAddr is the hardware address of the interface that PXE used, or nil.
	BootAddr net.HardwareAddr
	// Ignored has a reason for each word that cannot be followed.
	Ignored []error
	// LostAddress says that an ip= word is among those.
	LostAddress bool

	// netmask and gateway are the words with those keys. They complete an ip= that is only an address.
	netmask, gateway string

	bootDevice   string
	ignoreBootIf bool
	// unusable is the interfaces whose words are ignored.
	unusable []string
}

var (
	errUnsupported = errors.New("srpinit does not support it")
	errOwnTimeout  = errors.New("srp.timeout is the only time limit")
	// unsupported is the other keys of the kernel, klibc, initramfs-tools, dracut and Red Hat's installer.
	unsupported = lazyregexp.New(`^(?:bondopts|bondslaves|dhcpclass|dns|ethdevice|hwaddr|ib\.pkey|ip6|ksdevice|mtu|` +
		`vlanid|rd\.(?:ethtool|iscsi\.ibft|peerdns|znet.*|net\..+))$`)
	timeout = lazyregexp.New(`^(?:carrier_timeout|ethdevice-timeout|rd\.net\.timeout\..+|rd\.net\.dhcp\.retry)$`)
)

// maxLinks is our choice: how many bonds, bridges and VLANs a line may have.
const maxLinks = 64

// ParseNetwork reads the words that describe the network, and returns the others.
func ParseNetwork(words []Word) (n Network, rest []Word) {
	n.Names = make(map[string]net.HardwareAddr)
	var addresses []Word
	for _, w := range words {
		key, value, _ := w.Cut()
		if key == "ip" || key == "nfsaddrs" {
			addresses = append(addresses, w) // they depend on all others
		} else if known, err := n.set(key, value); known {
			n.ignore(w, err)
		} else {
			rest = append(rest, w)
		}
	}
	if n.ignoreBootIf {
		n.BootAddr = nil
	}
	n.sortLinks()
	if err := n.checkBootDevice(); err != nil {
		n.ignore(Word("bootdev="+n.bootDevice), err)
		n.bootDevice = ""
	}
	for _, w := range addresses {
		_, value, _ := w.Cut()
		err := n.addIP(value)
		n.ignore(w, err)
		n.LostAddress = n.LostAddress || err != nil
	}
	return n, rest
}

// checkBootDevice fails unless the image can find that interface. bootdev= only states a preference.
func (n *Network) checkBootDevice() error {
	switch {
	case n.bootDevice == "":
		return nil
	case n.IsIPoIB(n.bootDevice):
		return errors.New("an IPoIB interface must be named in ip=")
	case !n.IsKnown(n.bootDevice):
		return errors.New("no word says which interface that is")
	}
	return nil
}

func (n *Network) ignore(w Word, reason error) {
	if reason != nil {
		n.Ignored = append(n.Ignored, fmt.Errorf("%.100s: %w", w, reason))
	}
}

func (n *Network) set(key, value string) (known bool, err error) {
	switch key {
	case BootIf:
		n.BootAddr, err = parseBootIf(value)
	case "rd.bootif":
		n.ignoreBootIf = slices.Contains([]string{"0", "no", "off"}, value)
	case "bootdev":
		err = CheckDevice(value)
		if err == nil {
			n.bootDevice = value
		}
	case "ifname":
		err = n.addName(value)
	case "netmask":
		n.netmask = value
	case "gateway":
		n.gateway = value
	case "nameserver":
		err = n.addNameServer(value)
	case "rd.route":
		var r Route
		if r, err = parseRoute(value); err == nil {
			n.Routes = append(n.Routes, r)
		}
	case string(Bond), string(Bridge), string(VLAN), "team":
		err = n.addLink(LinkKind(key), value)
	default:
		return other(key, value)
	}
	return true, err
}

// ShapesNetwork reports whether w is a word about the network that srpinit supports, whatever its value is.
func (w Word) ShapesNetwork() bool {
	key, value, _ := w.Cut()
	_, rest := ParseNetwork([]Word{w})
	noEffect, _ := other(key, value)
	return len(rest) == 0 && !noEffect && key != "team"
}

// other judges a word that has no effect.
func other(key, value string) (known bool, err error) {
	switch {
	case key == "ip6" && (value == "off" || value == "none"):
		return true, nil
	case key == "ksdevice" && (strings.EqualFold(value, BootIf) || value == "link"): // as srpinit does anyway
		return true, nil
	case timeout.MatchString(key):
		return true, errOwnTimeout
	}
	return unsupported.MatchString(key), errUnsupported
}

func (n *Network) addName(value string) error {
	name, text, _ := strings.Cut(value, ":")
	addr, err := parseHardwareAddr(text)
	err = cmp.Or(checkInterface(name), err)
	if err != nil {
		n.unusable = append(n.unusable, name)
		return err
	}
	n.Names[name] = addr
	return nil
}

func (n *Network) addNameServer(value string) error {
	addr, err := netip.ParseAddr(strings.Trim(value, "[]"))
	if err != nil {
		return fmt.Errorf("%.64q is not an address", value)
	}
	n.DNS = append(n.DNS, addr)
	return nil
}

func (n *Network) addLink(kind LinkKind, value string) error {
	l, err := parseLink(kind, value)
	if kind == "team" {
		err = errors.New("srpinit does not support teams; use bond=")
	} else if len(n.Links) == maxLinks {
		err = fmt.Errorf("the limit is %d bonds, bridges and VLANs", maxLinks)
	}
	if err != nil {
		n.unusable = append(n.unusable, l.Name)
		return err
	}
	n.Links = slices.DeleteFunc(n.Links, func(earlier Link) bool { return earlier.Name == l.Name })
	n.Links = append(n.Links, l)
	return nil
}

// Link returns the interface to make under that name.
func (n *Network) Link(name string) (Link, bool) {
	i := slices.IndexFunc(n.Links, func(l Link) bool { return l.Name == name })
	if i < 0 {
		return Link{}, false
	}
	return n.Links[i], true
}

// sortLinks puts lower interfaces first. It drops those that lie on an unusable one, or on themselves.
func (n *Network) sortLinks() {
	waiting := n.Links
	n.Links = nil
	isPending := func(device string) bool {
		return slices.ContainsFunc(waiting, func(l Link) bool { return l.Name == device }) || n.checkUsable(device) != nil
	}
	for {
		i := slices.IndexFunc(waiting, func(l Link) bool { return !slices.ContainsFunc(l.Lower, isPending) })
		if i < 0 {
			break
		}
		n.Links = append(n.Links, waiting[i])
		waiting = slices.Delete(waiting, i, i+1)
	}
	for _, l := range waiting {
		lower := l.Lower[slices.IndexFunc(l.Lower, isPending)]
		n.ignore(Word(string(l.Kind)+"="+l.Name), cmp.Or(n.checkUsable(lower), fmt.Errorf("%s cannot be made first", lower)))
		n.unusable = append(n.unusable, l.Name)
	}
}

func (n *Network) checkUsable(device string) error {
	switch {
	case device == BootIf && n.BootAddr == nil:
		return errors.New("no BOOTIF= says which interface that is")
	case device != "" && slices.Contains(n.unusable, device) && !kernelInterface.MatchString(device):
		return fmt.Errorf("the word that defines %s is ignored", device)
	}
	return nil
}

func (n *Network) addIP(value string) error {
	if addr, _ := netip.ParseAddr(value); addr.Is4() {
		value = fmt.Sprintf("%s::%s:%s", value, n.gateway, n.netmask)
	}
	ip, err := ParseIP(value)
	if err != nil {
		return err
	}
	if ip.Addresses() {
		ip.Device = cmp.Or(ip.Device, n.bootDevice)
	}
	if ip.DHCP && n.IsIPoIB(cmp.Or(ip.Device, BootIf)) {
		return errors.New("srpinit has no DHCP for IPoIB; give it a static address")
	}
	if err := n.checkUsable(ip.Device); err != nil {
		return err
	}
	if ip.Addresses() || ip.Device != "" {
		n.IPs = append(n.IPs, ip)
	} else {
		n.Off = true
	}
	return nil
}

// AddDHCP does what ip=dhcp does.
func (n *Network) AddDHCP() {
	err := n.addIP("dhcp")
	n.ignore("ip=dhcp", err)
	n.LostAddress = err != nil
}
