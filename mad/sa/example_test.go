package sa_test

import (
	"context"
	"fmt"
	"log"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
)

// This asks the subnet administrator for the ports that have device management, and for a path to each.
func Example() {
	// With a real port, mads is mad.New on a umad.Port, and sm and lid come from its umad.Info.
	mads, sm, lid, stop := startSubnet()
	defer stop()

	ctx := context.Background()
	client := sa.New(mads, sm, sa.Config{})
	ports, err := client.Ports(ctx, sa.IsDM)
	if err != nil {
		log.Print(err)
		return
	}
	for _, port := range ports {
		path, err := client.Path(ctx, sa.PathRecord{SLID: lid, DLID: port.LID})
		if err != nil {
			log.Print(err)
			continue
		}
		fmt.Println(path.Addr(), "is port", path.DGID.GUID())
	}
	// Output:
	// LID 3 is port 0002c90300000031
	// LID 5 is port 0002c90300000051
}

// startSubnet simulates a subnet with two targets and one other host.
func startSubnet() (mads *mad.Engine, sm mad.Addr, lid mad.LID, stop func()) {
	var scope check.Scope
	var subnet fakefabric.Subnet
	manager := subnet.SA(&scope, 1,
		fakefabric.Node{LID: 3, GUID: 0x0002c90300000031, IOC: 0x0002c90300000030},
		fakefabric.Node{LID: 4, GUID: 0x0002c90300000041},
		fakefabric.Node{LID: 5, GUID: 0x0002c90300000051, IOC: 0x0002c90300000050},
	)
	return subnet.Engine(&scope, 2, mad.Config{}), manager.Addr, 2, scope.Close
}
