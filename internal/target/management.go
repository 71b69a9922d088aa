package target

import (
	"cmp"
	"math"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/mad"
)

// manage answers a device management Get.
func (t *Target) manage(endpoint *roce.Endpoint, from mad.Addr, m mad.Message) {
	// The class header goes back as it came, as with Linux's target: umad on IPv4 depends on that.
	data, status := t.attribute(m.Data[:ib.ClassHeaderLen(ib.ClassDM)], m)
	if err := endpoint.MAD().Send(from, m.Response(status, data)); err != nil {
		t.cfg.Log.Debug().Err(err).Msg("cannot answer a discovery query")
	}
}

func (t *Target) attribute(b []byte, m mad.Message) ([]byte, ib.Status) {
	if m.Version != ib.VersionDM {
		return b, ib.StatusBadVersion
	}
	switch m.Attribute {
	case ib.AttrIOUnitInfo:
		info := ib.IOUnitInfo{ChangeID: 1}
		for _, c := range t.cfg.Controllers {
			info.Slots = max(info.Slots, uint8(c.Slot))
			info.Present = append(info.Present, c.Slot)
		}
		return info.Append(b), 0
	case ib.AttrIOControllerProfile:
		c := t.controller(m.Modifier)
		if c == nil {
			return b, ib.StatusBadValue
		}
		return t.profile(c).Append(b), 0
	case ib.AttrServiceEntries:
		c, r := t.controller(m.Modifier>>16), ib.ParseEntryRange(m.Modifier)
		if c == nil || r.First > r.Last || r.Last-r.First >= ib.EntriesPerQuery || int(r.Last) >= len(c.Services) {
			return b, ib.StatusBadValue
		}
		for _, s := range c.Services[r.First : int(r.Last)+1] {
			b = (&ib.ServiceEntry{Name: cmp.Or(s.Name, srp.ServiceName(s.IDExt)), ID: s.ID}).Append(b)
		}
		return b, 0
	default:
		return b, ib.StatusBadAttribute
	}
}

func (t *Target) controller(slot uint32) *Controller {
	for i := range t.cfg.Controllers {
		if c := &t.cfg.Controllers[i]; uint32(c.Slot) == slot {
			return c
		}
	}
	return nil
}

func (t *Target) profile(c *Controller) *ib.IOControllerProfile {
	const sendsAndRDMA = 0x2b // it receives and sends messages, and issues READs and WRITEs
	p := c.Profile
	p.IOClass, p.IOSubclass, p.Protocol, p.ProtocolVersion = c.class(), srp.Subclass, srp.Protocol, srp.ProtocolVersion
	p.SendQueueDepth = cmp.Or(p.SendQueueDepth, uint16(min(t.cfg.Credits, math.MaxUint16)))
	p.SendSize = cmp.Or(p.SendSize, t.cfg.MessageSize)
	p.RDMAReadDepth, p.RDMASize, p.Operations = 4, maxTransfer, sendsAndRDMA
	p.ServiceEntries = uint8(len(c.Services))
	p.IDString = cmp.Or(p.IDString, "srpinit embedded target")
	return &p
}
