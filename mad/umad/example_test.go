package umad_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
	"github.com/srpinit/srpinit/mad/umad"
)

// This lists a machine's RDMA ports, and says which of them can be used.
func ExamplePorts() {
	root, remove := sampleMachine() // for this machine, root is "/"
	defer remove()

	ports, err := umad.Ports(root)
	if err != nil {
		log.Print(err) // the other ports are still listed
	}
	for _, port := range ports {
		if err := port.Err(); err != nil {
			fmt.Printf("%v: %v\n", port, err)
			continue
		}
		fmt.Printf("%v: GUID %v, LID %d, subnet manager at %v\n", port, port.GID.GUID(), port.LID, port.SM)
	}
	// Output:
	// mlx5_0:1: GUID 0002c90300000011, LID 7, subnet manager at LID 1
	// mlx5_0:2: the port is down (physical state 2: Polling)
}

// This opens the first port, and lists the nodes of its subnet. It needs an InfiniBand adapter, and usually root.
func ExampleOpen() {
	ports, err := umad.Ports("/")
	if len(ports) == 0 {
		log.Fatal("no RDMA port: ", err)
	}
	port, err := umad.Open(ports[0], mad.GID{})
	if err != nil {
		log.Fatal(err)
	}
	mads := mad.New(port, mad.Config{})
	defer mads.Close() // which closes the port

	nodes, err := sa.New(mads, ports[0].SM, sa.Config{}).Nodes(context.Background())
	if err != nil {
		log.Print(err)
	}
	for _, node := range nodes {
		fmt.Println(node.LID, node.PortGUID, node.Description)
	}
}

// sampleMachine writes the sysfs files of an adapter that has one active port, and one without a cable.
func sampleMachine() (root string, remove func()) {
	var scope check.Scope
	root, err := os.MkdirTemp("", "example")
	check.NoError(&scope, err)
	add := func(number int, lid mad.LID, attributes ...string) {
		gid := fakefabric.Node{GUID: 0x0002c90300000010 + mad.GUID(number)}.GID()
		port := ibsrp.Port{Device: "mlx5_0", Number: number}
		check.NoError(&scope, fakesys.Tree(root).AddPort(port, lid, gid, attributes...))
	}
	add(1, 7)
	add(2, 0, "state 1: DOWN", "phys_state 2: Polling")
	return root, func() { check.NoError(&scope, os.RemoveAll(root)) }
}
