package login_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/loopback"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// This discovers the services of a RoCE host, and logs in to each with retries.
// Package session turns such a connection into disks.
//
// A login evicts any live session that has the same port IDs.
func Example() {
	host, stop := loopback.StartTarget() // stands in for your target's address
	defer stop()
	if err := logInToAll(context.Background(), host, 5555); err != nil {
		log.Print(err)
	}
	// Output:
	// initiator 0000000000000000020000fffe000001
	// target    0002c90300a1b2c00002c90300a1b2c0
	// messages of up to 8260 bytes
}

func logInToAll(ctx context.Context, host netip.Addr, port uint16) error {
	local, err := roce.Source(host)
	if err != nil {
		return err
	}
	endpoint, err := roce.Open(local, roce.Config{})
	if err != nil {
		return err
	}
	defer endpoint.Close() // which also closes its connections

	addr := mad.Addr{GID: host.As16()}
	controllers, err := ioc.Query(ctx, endpoint.MAD(), addr)
	if err != nil {
		return err
	}
	var targets []login.Target
	for _, controller := range controllers {
		for _, service := range controller.Services {
			target := login.NewTarget(addr, controller, service)
			target.Service = connection.PortService(port) // on RoCE, Linux listens only through RDMA CM
			targets = append(targets, target)
		}
	}

	dial := func(ctx context.Context, target login.Target) (*login.Conn, error) {
		return login.Dial(ctx, endpoint.CM(), login.Identity{GUID: endpoint.GUID()}, target, login.Config{})
	}
	conns, err := login.Each(ctx, login.Policy{}, targets, dial)
	for _, conn := range conns {
		fmt.Println("initiator", conn.Initiator)
		fmt.Println("target   ", conn.Target)
		fmt.Println("messages of up to", conn.Limits.MessageSize, "bytes")
	}
	return err
}

// This computes the initiator port ID that a target's ACL must name, without logging in.
func ExampleIdentity_PortIDs() {
	target := login.Target{IOCGUID: 0x0002c90300a1b2c0, IDExt: 0x0002c90300a1b2c0, Class: ioc.ClassSRP}
	identity := login.Identity{GUID: 0x0002c90300000011, Ext: 1}
	initiator, _, err := identity.PortIDs(target)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(initiator)
	// Output: 00000000000000010002c90300000011
}
