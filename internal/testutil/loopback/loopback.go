// Package loopback runs the embedded target on a loopback address, for the examples.
package loopback

import (
	"net/netip"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// StartTarget serves one controller with one service and no disks, on port 5555. It panics if that fails.
func StartTarget() (host netip.Addr, stop func()) {
	var scope check.Scope
	host, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(&scope, err)
	endpoint, err := roce.Open(host, roce.Config{})
	check.NoError(&scope, err)
	served := target.Serve(endpoint, target.Config{Controllers: []target.Controller{{
		Slot:     1,
		Profile:  ib.IOControllerProfile{GUID: 0x0002c90300a1b2c0, IDString: "Example array"},
		Services: []target.Service{{ID: 0x0002c90300a1b2c0, IDExt: 0x0002c90300a1b2c0}},
	}}})
	return host, func() { check.NoError(&scope, served.Close()) }
}
