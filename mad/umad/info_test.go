package umad_test

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

func TestPorts(t *testing.T) {
	tree := fakesys.Tree(t.TempDir())
	gid := fakefabric.Node{GUID: 0x0002c90300000011}.GID()
	ports, err := umad.Ports(string(tree))
	check.That(t, len(ports) == 0 && err == nil, "got %v, %v", ports, err)

	table := []string{"sm_lid 0x1f", "sm_sl 2"}
	for slot := 2; slot < 12; slot++ {
		table = append(table, fmt.Sprintf("pkeys/%d 0x80%02x", slot, slot))
	}
	for number, items := range [][]string{
		table,
		{"state 1: DOWN", "phys_state 2: Polling"},
		{"state 2: INIT"},
		{"sm_lid 0x0"},
		{"lid junk"},
		{
			"link_layer Ethernet", "lid 0x0", "sm_lid 0x0", "gid_attrs/types/0 IB/RoCE v1", "gid_attrs/types/3 RoCE v2",
			"gids/3 ::ffff:192.0.2.3",
		},
	} {
		check.NoError(t, tree.AddPort(ibsrp.Port{Device: "mlx5_0", Number: number + 1}, 0x20, gid, items...))
	}
	ports, err = umad.Ports(string(tree))
	check.ErrorHas(t, err, "ports/5/lid")
	p := ports[0]
	check.That(t, p.String() == "mlx5_0:1" && p.LID == 0x20 && p.GID == gid && p.SM == mad.Addr{LID: 0x1f, SL: 2} &&
		p.PKeys[2] == 0x8002 && p.PKeys[11] == 0x800b, "got %#v", p)
	for i, want := range []error{nil, umad.ErrDown, umad.ErrNoSM, umad.ErrNoSM, nil} {
		check.ErrorIs(t, ports[i].Err(), want)
	}
	check.DeepEqual(t, slices.Collect(ports[4].Addresses()), []mad.GID{netip.MustParseAddr("192.0.2.3").As16()})

	_, err = umad.Open(p, mad.GID{})
	check.ErrorIs(t, err, umad.ErrNoDevice)
	check.NoError(t, tree.Put("sys/class/infiniband_mad", "abi_version 4", "umad0/ibdev mlx5_01", "umad0/port 1",
		"umad1/ibdev mlx5_0", "umad1/port 1"))
	_, err = umad.Open(p, mad.GID{})
	check.ErrorHas(t, err, "ABI version 4")
	check.NoError(t, tree.Put("sys/class/infiniband_mad", "abi_version 5"))
	_, err = umad.Open(p, mad.GID{})
	check.ErrorHas(t, err, "dev/infiniband/umad1")

	check.NoError(t, tree.Put("sys/class/infiniband_mad", "umad2/ibdev mlx5_0", "umad2/port 6"))
	_, err = umad.Open(ports[4], gid) // which it has only for RoCE v1
	check.ErrorHas(t, err, "dev/infiniband/umad2")
	_, err = umad.Open(ports[4], mad.GID{1})
	check.ErrorHas(t, err, "is not a RoCE address")
}
