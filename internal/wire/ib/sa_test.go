package ib_test

import (
	"net/netip"
	"testing"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
)

func TestOpenSMsRecords(t *testing.T) {
	mads := wiretest.OpenSM(t)
	record := func(i int) []byte { return mads[i].Data[ib.SAHeaderLen:] }
	h2 := ib.GID(netip.MustParseAddr("fe80::10:3").As16())
	h3 := ib.GID(netip.MustParseAddr("fe80::10:5").As16())

	wiretest.Exact(t, record(0), 36, ib.InformInfo{Trap: ib.TrapCapabilities, Subscribe: true})
	wiretest.Golden(t, mads[1].Data, 12, ib.RMPPHeader{
		Version: 1, Type: ib.RMPPData, Active: true, First: true, Segment: 1, Length: 6*112 + 4*20,
	})
	wiretest.Golden(t, mads[1].Data, 32, ib.SAHeader{Stride: 112})
	wiretest.Golden(t, record(1), 108, ib.NodeRecord{LID: 1, NodeGUID: 0x100000, PortGUID: 0x100001, Description: "h1"})
	wiretest.Golden(t, record(5), 64, ib.PathRecord{DGID: h3, SGID: h2, DLID: 3, SLID: 2, PKey: 0xffff})
	wiretest.Golden(t, record(6), 80, ib.Notice{Trap: ib.TrapOutOfService, GID: h3})
	wiretest.Golden(t, record(7), 80, ib.Notice{Trap: ib.TrapInService, GID: h3})
	wiretest.Golden(t, record(8), 80, ib.Notice{Trap: ib.TrapCapabilities, LID: 4, Capabilities: 0x0058c048})
	wiretest.Golden(t, record(9), 72, ib.ClassPortInfo{Capabilities: 0x2602})
	wiretest.Golden(t, record(10), 58, ib.PortInfoRecord{LID: 3, Number: 1, Capabilities: 0x0058c048})
}
