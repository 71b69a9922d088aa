package ib_test

import (
	"net/netip"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
)

var client, server = netip.MustParseAddr("192.0.2.3"), netip.MustParseAddr("192.0.2.2")

func TestMAD(t *testing.T) {
	b := wiretest.Frames(t, wiretest.Management)[3].Packet.Payload
	wiretest.Exact(t, b, ib.MADLen, ib.MAD{
		Class: ib.ClassDM, Version: 1, Method: ib.MethodGetResp, TID: 0x11, Attribute: ib.AttrIOControllerProfile,
		Modifier: 1, Data: b[24:],
	})
}

func TestHandshake(t *testing.T) {
	mads := wiretest.MADs(t, wiretest.Session)
	req := mads[0].Data
	rep := mads[1].Data
	rtu := mads[2].Data
	dreq := mads[3].Data
	drep := mads[4].Data
	wiretest.Exact(t, req, ib.MADDataLen, ib.REQ{
		CommIDs: ib.CommIDs{Local: 0x979fd4c6}, ServiceID: ib.PortService(5555), CAGUID: 0x505400fffe000003, QPN: 0x11,
		StartingPSN: 0xed62f0, ResponderResources: 4, FlowControl: true, RemoteCMTimeout: 20, LocalCMTimeout: 20,
		MaxCMRetries: 15, RetryCount: 7, RNRRetryCount: 7, PKey: 0xffff, MTU: ib.MTU4096, LocalLID: 0xffff, RemoteLID: 0xffff,
		LocalGID: client.As16(), RemoteGID: server.As16(), FlowLabel: 0x9524b, HopLimit: 64, ACKTimeout: 17,
		Private: req[140:],
	})
	wiretest.Exact(t, req[140:], ib.IPHeaderLen, ib.IPHeader{Src: netip.AddrPortFrom(client, 0xd068), Dst: server})
	ours, theirs := ib.CommIDs{Local: 0x979fd4c6, Remote: 0x98fb76c8}, ib.CommIDs{Local: 0x98fb76c8, Remote: 0x979fd4c6}
	wiretest.Exact(t, rep, ib.MADDataLen, ib.REP{
		CommIDs: theirs, QPN: 0x11, StartingPSN: 0x422da4, ResponderResources: 4, InitiatorDepth: 4, ACKDelay: 15,
		FlowControl: true, RNRRetryCount: 7, CAGUID: 0x505400fffe000002, Private: rep[36:],
	})
	wiretest.Exact(t, rtu, ib.MADDataLen, ours)
	wiretest.Exact(t, dreq, ib.MADDataLen, ib.DREQ{CommIDs: ours, RemoteQPN: 0x11})
	wiretest.Exact(t, drep, ib.MADDataLen, theirs)

	rej := wiretest.MADs(t, wiretest.Rejected)[1].Data
	wiretest.Exact(t, rej, ib.MADDataLen, ib.REJ{
		CommIDs: ib.CommIDs{Remote: 0x969fd4c6}, Reason: ib.RejectConsumer, Private: rej[84:],
	})
}

func TestHandBuiltCM(t *testing.T) {
	mra := [ib.MADDataLen]byte{3: 1, 7: 2, 8: 0x40, 9: 0xc0}
	wiretest.Exact(t, mra[:], len(mra), ib.MRA{
		CommIDs: ib.CommIDs{Local: 1, Remote: 2}, Subject: ib.SubjectREP, ServiceTimeout: 24,
	})
	info := [72]byte{0: 1, 8: 0xfe, 23: 9, 25: 0x30, 29: 7, 30: 0x80, 31: 1, 35: 5, 36: 0x80, 37: 1}
	wiretest.Exact(t, info[:], len(info), ib.Redirect{
		GID: ib.GID{0: 0xfe, 15: 9}, SL: 3, LID: 7, PKey: 0x8001, QPN: 5, QKey: ib.GSIQKey,
	})
}

func TestDeviceManagement(t *testing.T) {
	mads := wiretest.MADs(t, wiretest.Management)
	attribute := func(i int) []byte { return mads[i].Data[ib.ClassHeaderLen(ib.ClassDM):] }
	wiretest.Golden(t, attribute(1), 132, ib.IOUnitInfo{ChangeID: 1, Slots: 16, Present: []ib.Slot{1}})
	wiretest.Golden(t, attribute(3), 128, ib.IOControllerProfile{
		GUID: 0x505400fffe000002, VendorID: 0xffffff, IOClass: 0x0100, IOSubclass: 0x609e, Protocol: 0x0108,
		ProtocolVersion: 1,
		SendQueueDepth:  128, RDMAReadDepth: 4, SendSize: 8276, RDMASize: 65536, Operations: 0x2b, ServiceEntries: 1,
		IDString: "Linux SRP target",
	})
	wiretest.Exact(t, attribute(5), ib.ServiceEntryLen, ib.ServiceEntry{
		Name: "SRP.T10:505400fffe000002", ID: 0x505400fffe000002,
	})
	check.Equal(t, ib.EntryRange{Slot: 3, First: 4, Last: 7}.Modifier(), 0x030704)

	gaps := [132]byte{2: 255, 4: 0x01, 5: 0xf1, 6: 0x10, 131: 0x11}
	wiretest.Golden(t, gaps[:], len(gaps), ib.IOUnitInfo{Slots: 255, Present: []ib.Slot{2, 4, 5, 255}})
}

func FuzzMAD(f *testing.F) {
	for _, name := range []string{wiretest.Session, wiretest.Rejected, wiretest.Management} {
		for _, m := range wiretest.MADs(f, name) {
			f.Add(m.Append(nil))
			f.Add(m.Data[ib.ClassHeaderLen(m.Class):])
		}
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		wiretest.Stable[ib.MAD](t, b)
		wiretest.Stable[ib.Redirect](t, b)
		wiretest.Stable[ib.CommIDs](t, b)
		wiretest.Stable[ib.REQ](t, b)
		wiretest.Stable[ib.REP](t, b)
		wiretest.Stable[ib.REJ](t, b)
		wiretest.Stable[ib.MRA](t, b)
		wiretest.Stable[ib.DREQ](t, b)
		wiretest.Stable[ib.IPHeader](t, b)
		wiretest.Stable[ib.IOUnitInfo](t, b)
		wiretest.Stable[ib.RMPPHeader](t, b)
		wiretest.Stable[ib.SAHeader](t, b)
		wiretest.Stable[ib.ClassPortInfo](t, b)
		wiretest.Stable[ib.PortInfoRecord](t, b)
		wiretest.Stable[ib.PathRecord](t, b)
		wiretest.Stable[ib.InformInfo](t, b)
		wiretest.Stable[ib.Notice](t, b)
		var node ib.NodeRecord
		_ = node.Parse(b)
		check.Equal(t, wire.Printable(node.Description), node.Description)
		var profile ib.IOControllerProfile
		var entry ib.ServiceEntry
		_ = profile.Parse(b)
		_ = entry.Parse(b)
		check.Equal(t, wire.Printable(profile.IDString+entry.Name), profile.IDString+entry.Name)
	})
}
