package fakefabric

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// SA is a subnet administrator.
type SA struct {
	Addr mad.Addr
	mads *mad.Engine

	mu          sync.Mutex
	nodes       []Node
	subscribers map[subscription]bool
}

type subscription struct {
	lid  mad.LID
	trap ib.Trap
}

// SA runs an SA at a LID for as long as the test does.
func (s *Subnet) SA(t check.Cleaner, lid mad.LID, nodes ...Node) *SA {
	var transfers sync.WaitGroup
	t.Cleanup(transfers.Wait)
	sa := &SA{
		Addr: mad.Addr{LID: lid}, mads: s.Engine(t, lid, mad.Config{}), nodes: nodes,
		subscribers: make(map[subscription]bool),
	}
	for _, method := range []mad.Method{ib.MethodGet, ib.MethodSet} {
		sa.mads.Handle(ib.ClassSA, method, func(from mad.Addr, m mad.Message) {
			reply := m.Response(ib.StatusNoRecords, nil)
			if records := sa.answer(from, m); len(records) > 0 {
				reply = m.Response(0, append(make([]byte, ib.SAHeaderLen), records[0]...))
			}
			_ = sa.mads.Send(from, reply)
		})
	}
	sa.mads.Handle(ib.ClassSA, ib.MethodGetTable, func(from mad.Addr, m mad.Message) {
		const stride = 120 // unlike the size of any record
		m.Method |= ib.MethodResponse
		records := sa.answer(from, m)
		m.Data = (&ib.SAHeader{Stride: stride}).Append(nil)
		for _, r := range records {
			m.Data = append(append(m.Data, r...), make([]byte, stride-len(r))...)
		}
		transfers.Go(func() { _, _ = sa.mads.Transfer(context.Background(), from, m) })
	})
	return sa
}

// SetNodes replaces what the SA knows, without a trap.
func (sa *SA) SetNodes(nodes ...Node) {
	sa.mu.Lock()
	defer sa.mu.Unlock()
	sa.nodes = nodes
}

// Subscriptions counts the subscriptions.
func (sa *SA) Subscriptions() int {
	sa.mu.Lock()
	defer sa.mu.Unlock()
	return len(sa.subscribers)
}

// Report sends a notice to each subscriber, and fails the test unless it is answered.
func (sa *SA) Report(t testing.TB, n ib.Notice) {
	t.Helper()
	sa.mu.Lock()
	subscribers := maps.Clone(sa.subscribers)
	sa.mu.Unlock()
	for s := range subscribers {
		if s.trap != n.Trap {
			continue
		}
		result, err := sa.mads.Do(t.Context(), mad.Addr{LID: s.lid}, mad.Message{
			Class: ib.ClassSA, Version: ib.VersionSA, Method: ib.MethodReport, Attribute: ib.AttrNotice,
			Data: n.Append(make([]byte, ib.SAHeaderLen)),
		})
		check.NoError(t, err)
		check.Equal(t, result.Reply.Method, 0x86)
	}
}

func (sa *SA) answer(from mad.Addr, m mad.Message) (records [][]byte) {
	sa.mu.Lock()
	defer sa.mu.Unlock()
	var h ib.SAHeader
	_ = h.Parse(m.Data) // a datagram is long enough for this, and for each query below
	query := m.Data[ib.SAHeaderLen:]
	switch m.Attribute {
	case ib.AttrClassPortInfo:
		return [][]byte{(&ib.ClassPortInfo{Capabilities: ib.SAMatchesCapabilities}).Append(nil)}
	case ib.AttrInformInfo:
		var info ib.InformInfo
		_ = info.Parse(query)
		if info.Subscribe {
			sa.subscribers[subscription{from.LID, info.Trap}] = true
		} else {
			delete(sa.subscribers, subscription{from.LID, info.Trap})
		}
		return [][]byte{query}
	}
	for _, n := range sa.nodes {
		if record := n.record(m.Attribute, h.Mask, query); record != nil {
			records = append(records, record)
		}
	}
	return records
}

// record returns n's record, or nil if it does not match.
func (n Node) record(attribute mad.Attribute, mask ib.ComponentMask, query []byte) []byte {
	switch attribute {
	case ib.AttrNodeRecord:
		return (&ib.NodeRecord{LID: n.LID, PortGUID: n.GUID}).Append(nil)
	case ib.AttrPortInfoRecord:
		var want ib.PortInfoRecord
		_ = want.Parse(query)
		r := ib.PortInfoRecord{LID: n.LID, Number: 1}
		if n.IOC != 0 {
			r.Capabilities = ib.IsDM
		}
		if (mask&ib.PortInfoLID == 0 || want.LID == n.LID) && r.Capabilities&want.Capabilities == want.Capabilities {
			return r.Append(nil)
		}
	case ib.AttrPathRecord:
		var r ib.PathRecord
		_ = r.Parse(query)
		r.PKey = cmp.Or(r.PKey, ib.DefaultPKey)
		if (mask&ib.PathDLID == 0 || r.DLID == n.LID) && (mask&ib.PathDGID == 0 || r.DGID == n.GID()) &&
			(r.PKey == ib.DefaultPKey || slices.Contains(n.PKeys, r.PKey)) {
			r.DLID, r.DGID = n.LID, n.GID()
			return r.Append(nil)
		}
	}
	return nil
}
