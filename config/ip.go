package config

import (
	"errors"
	"net/netip"

	"github.com/srpinit/srpinit/internal/support/kernelargs"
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

func parseIP(value string) (IP, error) {
	ip, err := kernelargs.ParseIP(value)
	if ip.MAC != nil {
		err = errors.New("it ends in a MAC address; leave that out")
	}
	return IP{ip.Device, ip.DHCP, ip.Address, ip.Gateway, ip.Hostname, ip.DNS, ip.MTU}, err
}
