package kernelargs

import (
	"encoding/hex"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"
)

var (
	interfaceName = regexp.MustCompile(`^[\w.-]{1,15}$`)
	// macAsName is dracut's spelling of an interface by its address, and udev's.
	macAsName = regexp.MustCompile(`^(?:[[:xdigit:]]{2}(?:-[[:xdigit:]]{2}){5}|enx[[:xdigit:]]{12})$`)
	// ipoibName has the names that the kernel and udev give.
	ipoibName = regexp.MustCompile(`^ib[opsP]?\d`)
	// predictableName has the names that udev derives from a slot or a bus address.
	predictableName = regexp.MustCompile(`^(?:en|ib)[opsP]\d`)
)

// CheckInterface refuses what cannot be the name of an interface.
func CheckInterface(name string) error {
	if !interfaceName.MatchString(name) || strings.Trim(name, ".") == "" {
		return fmt.Errorf("%.64q is not the name of an interface", name)
	}
	return nil
}

// checkDevice also takes a hardware address in place of a name.
func checkDevice(device string) error {
	if macAsName.MatchString(device) {
		return nil
	}
	return CheckInterface(device)
}

// Sizes of hardware addresses.
const (
	ethernetSize = 6
	guidSize     = 8
)

// parseHardwareAddr returns an Ethernet address, or the port GUID of an IPoIB address. The rest of that one changes.
func parseHardwareAddr(text string) (net.HardwareAddr, error) {
	addr, err := net.ParseMAC(text)
	if err != nil {
		return nil, fmt.Errorf("%.64q is not a hardware address", text)
	}
	return addr[max(0, len(addr)-guidSize):], nil
}

// ParseBootIf reads PXE's notation, which starts with the type of the hardware. Some tools leave that out.
func ParseBootIf(text string) (net.HardwareAddr, error) {
	if addr, err := parseHardwareAddr(text); err == nil {
		return addr, nil
	}
	return parseHardwareAddr(text[min(len(text), len("01-")):])
}

// BootIf is the name by which a word means the interface that PXE used.
const BootIf = "BOOTIF"

// AddrOf returns the hardware address that a device stands for, or nil if only its name says which it is.
func (n *Network) AddrOf(device string) net.HardwareAddr {
	if addr, named := n.Names[device]; named {
		return addr
	}
	if device == BootIf {
		return n.BootAddr
	}
	if !macAsName.MatchString(device) {
		return nil
	}
	addr, _ := hex.DecodeString(strings.NewReplacer("enx", "", "-", "").Replace(device)) // the pattern has checked it
	return addr
}

// IsIPoIB reports whether a device is known to be on InfiniBand.
func (n *Network) IsIPoIB(device string) bool {
	if addr := n.AddrOf(device); addr != nil {
		return len(addr) != ethernetSize
	}
	if l, made := n.Link(device); made {
		return slices.ContainsFunc(l.Lower, n.IsIPoIB)
	}
	return ipoibName.MatchString(device)
}

// NeedsUdev reports whether a device has a name that only udev gives.
func (n *Network) NeedsUdev(device string) bool {
	_, made := n.Link(device)
	return predictableName.MatchString(device) && n.AddrOf(device) == nil && !made
}
