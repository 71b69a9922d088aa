package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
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
}

const ipSyntax = "write dhcp, IFACE:dhcp or ADDRESS::GATEWAY:NETMASK:HOSTNAME:IFACE:off"

var (
	dracutMAC       = regexp.MustCompile(`(:[0-9a-fA-F]{2}){6}$`)
	kernelInterface = regexp.MustCompile(`^(eth|ib)\d+$`)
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

// parseIP reads the kernel's syntax, and dracut's additions: IFACE:dhcp, brackets, a prefix length and the MTU.
func parseIP(value string) (ip IP, err error) {
	if dracutMAC.MatchString(value) {
		return ip, errors.New("it ends in a MAC address, which srpinit does not set; leave that out")
	}
	fields := ipFields(value)
	switch {
	case len(fields) == 1 && isMethod(fields[0]):
		err = ip.setMethod(fields[0])
		return ip, err
	case len(fields) == 1 && kernelInterface.MatchString(fields[0]):
		return IP{Device: fields[0], DHCP: true}, nil
	case len(fields) > 1 && len(fields) <= 3 && fields[1] != "" && isMethod(fields[1]):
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
	if ip.Hostname != "" && (len(ip.Hostname) > 64 || !hostName.MatchString(ip.Hostname)) {
		return fmt.Errorf("%.64q is not a host name", ip.Hostname)
	}
	if ip.Device != "" {
		if err := checkInterface(ip.Device); err != nil {
			return err
		}
	}
	if fields[0] == "0.0.0.0" {
		fields[0] = ""
	}
	if fields[0] == "" && fields[6] == "" {
		fields[6] = "dhcp"
	}
	if err := ip.setMethod(fields[6]); err != nil {
		return err
	}
	if err := ip.setAddress(fields[0], fields[3], fields[2]); err != nil {
		return err
	}
	return ip.setExtras(fields[7:9])
}

var dhcpMethods = []string{"dhcp", "on", "any", "both", "bootp", "dhcp,dhcp6", "dhcp6,dhcp"}

func isMethod(s string) bool { return new(IP).setMethod(s) == nil }

func (ip *IP) setMethod(method string) error {
	ip.DHCP = slices.Contains(dhcpMethods, strings.ToLower(method))
	if !ip.DHCP && !slices.Contains([]string{"", "off", "none", "static"}, strings.ToLower(method)) {
		return fmt.Errorf("the method %.64q is not dhcp or off; %s", method, ipSyntax)
	}
	return nil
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
		} else if mtu, err := strconv.ParseUint(field, 10, 16); err == nil && mtu >= 576 {
			ip.MTU = int(mtu)
		} else if field != "" {
			return fmt.Errorf("%.64q is neither a name server nor an MTU", field)
		}
	}
	return nil
}

func checkInterface(name string) error {
	if !zoneName.MatchString(name) {
		return fmt.Errorf("%.64q is not the name of an interface", name)
	}
	return nil
}
