package sa

import (
	"context"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// ClassPortInfo is what an SA can do.
type ClassPortInfo struct {
	// MatchesCapabilities says that [Client.Ports] works.
	MatchesCapabilities bool
}

// ClassPortInfo asks the SA about itself.
func (c *Client) ClassPortInfo(ctx context.Context) (ClassPortInfo, error) {
	var info ib.ClassPortInfo
	err := c.get(ctx, query{attribute: ib.AttrClassPortInfo}, info.Parse)
	return ClassPortInfo{info.Capabilities&ib.SAMatchesCapabilities != 0}, err
}

// NodeRecord is one addressable port of a node. Its text is safe to print.
type NodeRecord struct {
	LID                mad.LID
	NodeGUID, PortGUID mad.GUID
	Description        string
}

// Nodes lists every node that shares a partition with us, in the SA's order.
func (c *Client) Nodes(ctx context.Context) ([]NodeRecord, error) {
	return table(ctx, c, query{attribute: ib.AttrNodeRecord}, func(r ib.NodeRecord) NodeRecord { return NodeRecord(r) })
}

// Capabilities is a port's 32-bit CapabilityMask.
type Capabilities = ib.Capabilities

// IsDM is the capability of a port that answers device management.
const IsDM Capabilities = ib.IsDM

// PortInfoRecord is one port.
type PortInfoRecord struct {
	LID          mad.LID
	Number       uint8
	Capabilities Capabilities
}

// Ports lists the ports that have all of capabilities, in the SA's order.
// It needs [ClassPortInfo.MatchesCapabilities].
func (c *Client) Ports(ctx context.Context, capabilities Capabilities) ([]PortInfoRecord, error) {
	want := ib.PortInfoRecord{Capabilities: capabilities}
	q := query{ib.AttrPortInfoRecord, ib.MatchSetCapabilities, ib.PortInfoCapabilities, want.Append(nil)}
	return table(ctx, c, q, func(r ib.PortInfoRecord) PortInfoRecord { return PortInfoRecord(r) })
}

// Port returns the port that has lid. For a switch, that is port 0.
func (c *Client) Port(ctx context.Context, lid mad.LID) (PortInfoRecord, error) {
	r := ib.PortInfoRecord{LID: lid}
	q := query{ib.AttrPortInfoRecord, 0, ib.PortInfoLID, r.Append(nil)}
	err := c.get(ctx, q, r.Parse)
	if hasStatus(err, ib.StatusTooManyRecords) {
		q.mask |= ib.PortInfoNumber
		err = c.get(ctx, q, r.Parse)
	}
	return PortInfoRecord(r), err
}

// PathRecord is a way between two ports.
type PathRecord struct {
	DGID, SGID mad.GID
	DLID, SLID mad.LID
	PKey       mad.PKey
	SL         uint8
}

// Addr returns the destination.
func (p PathRecord) Addr() mad.Addr {
	return mad.Addr{LID: p.DLID, GID: p.DGID, PKey: p.PKey, SL: p.SL}
}

// Path returns a reversible path that matches the nonzero GIDs, LIDs and PKey of want, which must name both ends.
func (c *Client) Path(ctx context.Context, want PathRecord) (PathRecord, error) {
	var r ib.PathRecord
	err := c.get(ctx, want.query(), r.Parse)
	return PathRecord(r), err
}

// Paths is like [Client.Path], but want names only the source, and there is a path to each port that it can reach.
func (c *Client) Paths(ctx context.Context, want PathRecord) ([]PathRecord, error) {
	return table(ctx, c, want.query(), func(r ib.PathRecord) PathRecord { return PathRecord(r) })
}

func (p PathRecord) query() query {
	mask := ib.PathReversible | ib.PathCount | component(p.DGID, ib.PathDGID) | component(p.SGID, ib.PathSGID) |
		component(p.DLID, ib.PathDLID) | component(p.SLID, ib.PathSLID) | component(p.PKey, ib.PathPKey)
	return query{ib.AttrPathRecord, 0, mask, (*ib.PathRecord)(&p).Append(nil)}
}

// component returns bit, unless field is zero.
func component[T comparable](field T, bit ib.ComponentMask) ib.ComponentMask {
	if field == *new(T) {
		return 0
	}
	return bit
}
