package kernelargs

import (
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

var (
	interfaceName = lazyregexp.New(`^[\w.-]{1,15}$`)
	// macAsName is dracut's spelling of an interface by its address, and udev's.
	macAsName = lazyregexp.New(`^(?:[[:xdigit:]]{2}(?:-[[:xdigit:]]{2}){5}|enx[[:xdigit:]]{12})$`)
	// ipoibName has the names that the kernel and udev give.
	ipoibName = lazyregexp.New(`^ib[opsP]?\d`)
	// kernelInterface has the names that the kernel gives.
	kernelInterface = lazyregexp.New(`^(eth|ib)\d+$`)
	// predictableName has the names that udev derives from a slot or a bus address.
	predictableName = lazyregexp.New(`^(?:en|ib)[opsP]\d`)
)

// checkInterface refuses what cannot be the name of an interface.
func checkInterface(name string) error {
	if !interfaceName.MatchString(name) || strings.Trim(name, ".") == "" {
		return fmt.Errorf("%.64q is not the name of an interface", name)
	}
	return nil
}

// CheckDevice refuses what is neither the name of an interface nor a hardware address in place of one.
func CheckDevice(device string) error {
	if macAsName.MatchString(device) {
		return nil
	}
	return checkInterface(device)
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

// parseBootIf reads PXE's notation, which starts with the type of the hardware. Some tools leave that out.
func parseBootIf(text string) (net.HardwareAddr, error) {
	addr, err := parseHardwareAddr(text)
	if err != nil {
		addr, err = parseHardwareAddr(text[min(len(text), len("01-")):])
	}
	if err == nil && slices.Max(addr) == 0 {
		return nil, errors.New("no interface has that address")
	}
	return addr, err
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
	return predictableName.MatchString(device) && !n.IsKnown(device)
}

// IsKnown reports whether a word defines a device, or it has a name that the kernel gives to adapters.
func (n *Network) IsKnown(device string) bool {
	_, made := n.Link(device)
	return made || n.AddrOf(device) != nil || kernelInterface.MatchString(device)
}
