package roce_test

import (
	"errors"
	"fmt"
	"log"
	"net/netip"
	"syscall"

	"github.com/srpinit/srpinit/connection/roce"
)

// This opens an endpoint on the local address that leads to a peer.
// Pass its MAD engine to ioc.Query, and its connection manager to login.Dial.
func ExampleOpen() {
	peer := netip.MustParseAddr("127.0.0.1") // stands in for your target's address
	local, err := roce.Source(peer)
	if err != nil {
		log.Fatal(err)
	}
	endpoint, err := roce.Open(local, roce.Config{MTU: 1024})
	if err != nil {
		log.Fatal(err)
	}
	defer endpoint.Close()
	fmt.Println("port GUID", endpoint.GUID())

	// An address has only one endpoint, so all connections from that address must share it.
	_, err = roce.Open(local, roce.Config{})
	fmt.Println("address in use:", errors.Is(err, syscall.EADDRINUSE))
	// Output:
	// port GUID 020000fffe000001
	// address in use: true
}

// This finds the GUID for a target's ACL, without opening an endpoint.
func ExamplePortGUID() {
	guid, err := roce.PortGUID(netip.MustParseAddr("127.0.0.1"))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(guid)
	// Output: 020000fffe000001
}
