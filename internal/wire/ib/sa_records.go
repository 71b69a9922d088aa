package ib

import "github.com/srpinit/srpinit/internal/wire"

// NodeRecord describes one addressable port of a node.
type NodeRecord struct {
	LID                LID
	NodeGUID, PortGUID GUID
	// Description is printable after Parse.
	Description string
}

const nodeRecordLen = 108

// Append encodes n.
func (n *NodeRecord) Append(b []byte) []byte {
	b, p := wire.Extend(b, nodeRecordLen)
	be.PutUint16(p, uint16(n.LID))
	be.PutUint64(p[16:], uint64(n.NodeGUID))
	be.PutUint64(p[24:], uint64(n.PortGUID))
	copy(p[44:], n.Description)
	return b
}

// Parse decodes a NodeRecord.
func (n *NodeRecord) Parse(b []byte) error {
	if err := wire.Need("NodeRecord", b, nodeRecordLen); err != nil {
		return err
	}
	*n = NodeRecord{LID(be.Uint16(b)), GUID(be.Uint64(b[16:])), GUID(be.Uint64(b[24:])), wire.Text(b[44:nodeRecordLen])}
	return nil
}

// Capabilities is a port's CapabilityMask.
type Capabilities uint32

// IsDM says that a port answers device management.
const IsDM Capabilities = 1 << 19

// PortInfoRecord describes one port. All ports of a switch have its LID.
type PortInfoRecord struct {
	LID          LID
	Number       uint8
	Capabilities Capabilities
}

// The components of a PortInfoRecord, and the modifier that matches only set capabilities.
const (
	PortInfoLID          ComponentMask = 1 << 0
	PortInfoNumber       ComponentMask = 1 << 1
	PortInfoCapabilities ComponentMask = 1 << 7
	MatchSetCapabilities               = 1 << 31

	portInfoRecordLen = 4 + 54 // as in release 1.1; later ones have more
)

// Append encodes r.
func (r *PortInfoRecord) Append(b []byte) []byte {
	b, p := wire.Extend(b, portInfoRecordLen)
	be.PutUint16(p, uint16(r.LID))
	p[2] = r.Number
	be.PutUint32(p[24:], uint32(r.Capabilities))
	return b
}

// Parse decodes a PortInfoRecord.
func (r *PortInfoRecord) Parse(b []byte) error {
	if err := wire.Need("PortInfoRecord", b, portInfoRecordLen); err != nil {
		return err
	}
	*r = PortInfoRecord{LID(be.Uint16(b)), b[2], Capabilities(be.Uint32(b[24:]))}
	return nil
}

// PathRecord is a way between two ports.
type PathRecord struct {
	DGID, SGID GID
	DLID, SLID LID
	PKey       PKey
	SL         uint8
}

// The components of a PathRecord.
const (
	PathDGID       ComponentMask = 1 << 2
	PathSGID       ComponentMask = 1 << 3
	PathDLID       ComponentMask = 1 << 4
	PathSLID       ComponentMask = 1 << 5
	PathReversible ComponentMask = 1 << 11
	PathCount      ComponentMask = 1 << 12
	PathPKey       ComponentMask = 1 << 13

	pathRecordLen = 64
)

// Append encodes r as a query for one reversible path to each destination.
func (r *PathRecord) Append(b []byte) []byte {
	const oneReversible = 0x81
	b, p := wire.Extend(b, pathRecordLen)
	copy(p[8:], r.DGID[:])
	copy(p[24:], r.SGID[:])
	be.PutUint16(p[40:], uint16(r.DLID))
	be.PutUint16(p[42:], uint16(r.SLID))
	p[49], p[53] = oneReversible, r.SL
	be.PutUint16(p[50:], uint16(r.PKey))
	return b
}

// Parse decodes a PathRecord.
func (r *PathRecord) Parse(b []byte) error {
	if err := wire.Need("PathRecord", b, pathRecordLen); err != nil {
		return err
	}
	*r = PathRecord{
		DGID: GID(b[8:]), SGID: GID(b[24:]), DLID: LID(be.Uint16(b[40:])), SLID: LID(be.Uint16(b[42:])),
		PKey: PKey(be.Uint16(b[50:])), SL: b[53] & 0xf,
	}
	return nil
}
