package ioc_test

import (
	"fmt"
	"testing"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

func query(t *testing.T, b *testbed.Bed) ([]ioc.Controller, error) {
	return ioc.Query(t.Context(), b.Initiator.MAD(), testbed.Entry.Addr)
}

// replay answers as Linux did, and only the very queries that it was asked.
func replay(t *testing.T, b *testbed.Bed, edit func(answer *ib.MAD)) {
	mads := wiretest.MADs(t, wiretest.Management)
	engine := b.Endpoint(testbed.TargetIP, roce.Config{}).MAD()
	engine.Handle(ib.ClassDM, ib.MethodGet, func(from mad.Addr, m mad.Message) {
		for i := 0; i < len(mads); i += 2 {
			asked, answer := mads[i], mads[i+1]
			got := ib.MAD{
				Class: m.Class, Version: m.Version, Method: m.Method, Status: m.Status, TID: asked.TID, Attribute: m.Attribute,
				Modifier: m.Modifier, Data: m.Data,
			}
			if string(asked.Append(nil)) == string(got.Append(nil)) {
				edit(&answer)
				_ = engine.Send(from, m.Response(answer.Status, answer.Data))
			}
		}
	})
}

var linux = []ioc.Controller{{
	Slot: 1, GUID: 0x505400fffe000002, Name: "Linux SRP target", Class: ioc.ClassSRP, MessageSize: 8276, QueueDepth: 128,
	Services: []ioc.Service{
		{Name: "SRP.T10:505400fffe000002", ID: 0x505400fffe000002, SRP: true, IDExt: 0x505400fffe000002},
	},
}}

func TestLinuxTarget(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		replay(t, b, func(*ib.MAD) {})
		got, err := query(t, b)
		check.NoError(t, err)
		check.DeepEqual(t, got, linux)
	})
}

func TestSilentSlotHidesNoOther(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		replay(t, b, func(answer *ib.MAD) {
			if answer.Attribute == ib.AttrIOUnitInfo {
				answer.Data = (&ib.IOUnitInfo{Slots: 9, Present: []ib.Slot{1, 9}}).Append(make([]byte, 40))
			}
		})
		got, err := query(t, b)
		check.ErrorIs(t, err, mad.ErrTimeout)
		check.ErrorHas(t, err, "slot 9")
		check.DeepEqual(t, got, linux)
	})
}

func TestEverySlotAndEntryOverABadNetwork(t *testing.T) {
	var served []target.Controller
	var want []ioc.Controller
	for slot, entries := range []int{2: 9, 5: 0, 6: 4, 255: 255} {
		if entries == 0 && slot != 5 {
			continue
		}
		profile := ib.IOControllerProfile{
			GUID: ib.GUID(slot), IOClass: ioc.ClassOldSRP, SendQueueDepth: 512, SendSize: 996, IDString: "a\x1b[2J\nb",
		}
		c := target.Controller{Slot: ib.Slot(slot), Profile: profile}
		w := ioc.Controller{
			Slot: slot, GUID: profile.GUID, Name: "a\ufffd[2J\ufffdb", Class: ioc.ClassOldSRP, MessageSize: 996, QueueDepth: 512,
		}
		for i := range entries {
			s := ioc.Service{ID: ib.ServiceID(slot<<16 | i), Name: "VNIC, and its name fills the whole field.."[:40]}
			if i != 1 {
				s.SRP = true
				s.IDExt = ioc.Extension(0xabc<<32 | slot<<8 | i)
				s.Name = fmt.Sprintf("SRP.T10:%016X", uint64(s.IDExt))
			}
			c.Services = append(c.Services, target.Service{ID: s.ID, Name: s.Name})
			w.Services = append(w.Services, s)
		}
		served = append(served, c)
		want = append(want, w)
	}
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		b.Serve(target.Config{Controllers: served})
		b.SetFault(simnet.Chaos(1, 0.03))
		got, err := query(t, b)
		check.NoError(t, err)
		check.DeepEqual(t, got, want)
	})
}

func TestHostWithoutDeviceManagement(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		b.Endpoint(testbed.TargetIP, roce.Config{})
		_, err := query(t, b)
		check.ErrorIs(t, err, ioc.ErrUnsupported)
	})
}
