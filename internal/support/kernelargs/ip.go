package kernelargs

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// IP is one ip= word.
type IP struct {
	// Device is empty if any will do.
	Device string
	DHCP   bool
	// Address is invalid under DHCP, and for ip=off.
	Address  netip.Prefix
	Gateway  netip.Addr
	Hostname string
	DNS      []netip.Addr
	MTU      int
	// MAC is the address to give the interface, or nil.
	MAC net.HardwareAddr
}

// Addresses reports whether the word gives its interface an address.
func (ip IP) Addresses() bool { return ip.DHCP || ip.Address.IsValid() }

const ipSyntax = "write dhcp, IFACE:dhcp or ADDRESS::GATEWAY:NETMASK:HOSTNAME:IFACE:off"

var (
	dracutMAC = lazyregexp.New(`(:[0-9a-fA-F]{2}){6}$`)
	hostName  = lazyregexp.New(`^[\w.-]{1,64}$`)
)

// ipFields splits value at the colons outside brackets.
func ipFields(value string) (fields []string) {
	for bracketed := false; ; {
		end := strings.IndexFunc(value, func(r rune) bool {
			bracketed = r == '[' || bracketed && r != ']'
			return r == ':' && !bracketed
		})
		if end < 0 {
			return append(fields, value)
		}
		fields = append(fields, value[:end])
		value = value[end+1:]
	}
}

// ParseIP reads the kernel's syntax, and dracut's additions: IFACE:dhcp, brackets, a prefix length, MTU and MAC.
func ParseIP(value string) (ip IP, err error) {
	if mac := dracutMAC.FindString(value); mac != "" {
		value = strings.TrimSuffix(value, mac)
		ip.MAC, _ = net.ParseMAC(mac[1:]) // the pattern has checked it
	}
	fields := ipFields(value)
	switch {
	case len(fields) == 1 && isMethod(fields[0]):
		err = ip.setMethod(fields[0])
		return ip, err
	case len(fields) == 1 && (kernelInterface.MatchString(fields[0]) || predictableName.MatchString(fields[0])):
		fields = []string{5: fields[0]}
	case len(fields) > 1 && len(fields) <= 4 && fields[1] != "" && isMethod(fields[1]):
		fields = append([]string{5: ""}[:5], fields...)
	case len(fields) > 10:
		return ip, errors.New("it has too many fields; an IPv6 address needs brackets")
	}
	err = ip.setFields(append(fields, make([]string, 10)...))
	return ip, err
}

// setFields reads the ten fields of the kernel's long form.
func (ip *IP) setFields(fields []string) error {
	ip.Hostname, ip.Device = fields[4], fields[5]
	if ip.Device == "all" { // klibc's
		ip.Device = ""
	}
	if ip.Hostname != "" && !hostName.MatchString(ip.Hostname) {
		return fmt.Errorf("%.64q is not a host name", ip.Hostname)
	}
	if ip.Device != "" {
		if err := CheckDevice(ip.Device); err != nil {
			return err
		}
	}
	if fields[0] == "0.0.0.0" {
		fields[0] = ""
	}
	if fields[0] == "" && fields[6] == "" {
		fields[6] = "dhcp"
	}
	if fields[0] == "" && strings.EqualFold(fields[6], "static") {
		return errors.New("the method static needs an address; " + ipSyntax)
	}
	if err := ip.setMethod(fields[6]); err != nil {
		return err
	}
	if err := ip.setAddress(fields[0], fields[3], fields[2]); err != nil {
		return err
	}
	return ip.setExtras(fields[7:9])
}

var (
	dhcpMethods   = []string{"dhcp", "on", "any", "all", "both", "bootp", "single-dhcp"}
	staticMethods = []string{"", "off", "none", "static"}
	// otherMethods are known, and not supported.
	otherMethods = []string{"dhcp6", "auto6", "either6", "link6", "link-local", "ibft", "rarp"}
)

// methods splits dracut's list of them. After dhcp, the kernel takes a client ID there.
func methods(list string) []string { return strings.Split(strings.ToLower(list), ",") }

func isMethod(list string) bool {
	return slices.Contains(slices.Concat(dhcpMethods, staticMethods, otherMethods), methods(list)[0])
}

func (ip *IP) setMethod(list string) error {
	has := func(known []string) bool {
		return slices.ContainsFunc(methods(list), func(m string) bool { return slices.Contains(known, m) })
	}
	ip.DHCP = has(dhcpMethods)
	switch {
	case ip.DHCP || has(staticMethods):
		return nil
	case has(otherMethods):
		return fmt.Errorf("the method %.64q is not supported; %s", list, ipSyntax)
	}
	return fmt.Errorf("the method %.64q is not dhcp or off; %s", list, ipSyntax)
}

func (ip *IP) setAddress(client, netmask, gateway string) error {
	if client == "" {
		return nil
	}
	client, length, _ := strings.Cut(client, "/")
	addr, err := netip.ParseAddr(strings.Trim(client, "[]"))
	if err != nil || addr.IsUnspecified() || addr.IsMulticast() {
		return fmt.Errorf("%.64q is not an address; %s", client, ipSyntax)
	}
	netmask = cmp.Or(netmask, length)
	bits, err := strconv.Atoi(netmask)
	if mask := net.IPMask(net.ParseIP(netmask).To4()); mask != nil || netmask == "" && addr.Is4() {
		if mask == nil { // as the kernel does
			mask = net.IP(addr.AsSlice()).DefaultMask()
		}
		bits, _ = mask.Size()
	} else if err != nil && netmask == "" {
		bits = 64
	}
	ip.DHCP = false
	ip.Address = netip.PrefixFrom(addr, bits)
	if bits == 0 || !ip.Address.IsValid() {
		return fmt.Errorf("%.64q is neither a netmask nor a prefix length", netmask)
	}
	if gateway == "" || gateway == "0.0.0.0" {
		return nil
	}
	ip.Gateway, err = netip.ParseAddr(strings.Trim(gateway, "[]"))
	if err != nil || ip.Gateway.Is4() != addr.Is4() {
		return fmt.Errorf("%.64q is not a gateway for %v", gateway, addr)
	}
	return nil
}

func (ip *IP) setExtras(fields []string) error {
	for _, field := range fields {
		if addr, err := netip.ParseAddr(strings.Trim(field, "[]")); err == nil {
			ip.DNS = append(ip.DNS, addr)
		} else if mtu, err := parseMTU(field); err == nil {
			ip.MTU = mtu
		} else if field != "" {
			return fmt.Errorf("%.64q is neither a name server nor an MTU", field)
		}
	}
	return nil
}

func parseMTU(text string) (int, error) {
	const least = 576
	mtu, err := strconv.ParseUint(text, 10, 16)
	if err != nil || mtu < least {
		return 0, fmt.Errorf("%.64q is not an MTU", text)
	}
	return int(mtu), nil
}

// Route is one rd.route= word.
type Route struct {
	To      netip.Prefix
	Gateway netip.Addr
	// Device is empty if the gateway is to say.
	Device string
}

func parseRoute(value string) (r Route, err error) {
	fields := append(ipFields(value), "", "")
	plain := strings.NewReplacer("[", "", "]", "").Replace
	r.Device = fields[2]
	r.To, err = netip.ParsePrefix(plain(fields[0]))
	if err == nil && (fields[1] != "" || r.Device == "") {
		r.Gateway, err = netip.ParseAddr(plain(fields[1]))
	}
	if err == nil && r.Device != "" {
		err = CheckDevice(r.Device)
	}
	if err != nil {
		return r, errors.New("write NETWORK/LENGTH:GATEWAY, and then :IFACE if needed")
	}
	r.To = r.To.Masked()
	return r, nil
}
