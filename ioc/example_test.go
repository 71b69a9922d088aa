package ioc_test

import (
	"context"
	"fmt"
	"log"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/testutil/loopback"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// This lists the controllers and services of one RoCE host.
func ExampleQuery() {
	host, stop := loopback.StartTarget() // stands in for your target's address
	defer stop()

	local, err := roce.Source(host)
	if err != nil {
		log.Print(err)
		return
	}
	endpoint, err := roce.Open(local, roce.Config{})
	if err != nil {
		log.Print(err)
		return
	}
	defer endpoint.Close()

	controllers, err := ioc.Query(context.Background(), endpoint.MAD(), mad.Addr{GID: host.As16()})
	if err != nil {
		log.Print(err) // the controllers that could be read are still returned
	}
	for _, c := range controllers {
		fmt.Printf("slot %d: %s, GUID %v\n", c.Slot, c.Name, c.GUID)
		for _, s := range c.Services {
			fmt.Println("service", s.Name)
		}
	}
	// Output:
	// slot 1: Example array, GUID 0002c90300a1b2c0
	// service SRP.T10:0002C90300A1B2C0
}

// This finds every SRP target on an InfiniBand subnet.
func ExampleAgent_Scan() {
	port, stop := startSubnet() // with a real adapter, fill in an ioc.Port from a umad.Info
	defer stop()

	agent := ioc.NewAgent(func() []ioc.Port { return []ioc.Port{port} }, ioc.AgentConfig{})
	targets, failures := agent.Scan(context.Background())
	for _, err := range failures {
		log.Print(err) // each may hide some targets
	}
	for _, t := range targets {
		fmt.Printf("%s reaches controller %v at %v\n", t.Port, t.Controller.GUID, t.Addr)
	}
	// Output:
	// mlx5_0:1 reaches controller 0002c90300000030 at LID 3
	// mlx5_0:1 reaches controller 0002c90300000040 at LID 4
}

// startSubnet simulates a subnet with two targets, and returns a local port on it.
func startSubnet() (port ioc.Port, stop func()) {
	var scope check.Scope
	var subnet fakefabric.Subnet
	local := fakefabric.Node{LID: 2, GUID: 0x0002c90300000021}
	targets := []fakefabric.Node{
		{LID: 3, GUID: 0x0002c90300000031, IOC: 0x0002c90300000030},
		{LID: 4, GUID: 0x0002c90300000041, IOC: 0x0002c90300000040},
	}
	for _, node := range targets {
		subnet.Serve(&scope, node)
	}
	manager := subnet.SA(&scope, 1, targets...)
	mads := subnet.Engine(&scope, local.LID, mad.Config{})
	return ioc.Port{
		Name: "mlx5_0:1", MADs: mads, LID: local.LID, GID: local.GID(), SM: manager.Addr, PKeys: []mad.PKey{0xffff},
	}, scope.Close
}
