package ib

import "github.com/srpinit/srpinit/internal/wire"

// REQPrivateLen is the room for private data in a REQ.
const REQPrivateLen = 92

// REQ asks for a connection. Local means the sender; there is no alternate path.
type REQ struct {
	CommIDs
	ServiceID ServiceID
	CAGUID    GUID
	QPN       QPN
	// StartingPSN is the first PSN that the sender expects to receive.
	StartingPSN        PSN
	ResponderResources uint8
	InitiatorDepth     uint8
	// Transport is 0 for a reliable connection.
	Transport       uint8
	FlowControl     bool
	RemoteCMTimeout Timeout
	LocalCMTimeout  Timeout
	MaxCMRetries    uint8
	RetryCount      uint8
	RNRRetryCount   uint8
	PKey            PKey
	MTU             MTU
	LocalLID        LID
	RemoteLID       LID
	LocalGID        GID
	RemoteGID       GID
	FlowLabel       uint32
	TrafficClass    uint8
	HopLimit        uint8
	SL              uint8
	ACKTimeout      Timeout
	Private         []byte
}

// Append encodes r.
func (r *REQ) Append(b []byte) []byte {
	b, p := r.start(b)
	be.PutUint64(p[8:], uint64(r.ServiceID))
	be.PutUint64(p[16:], uint64(r.CAGUID))
	put24(p[32:], uint32(r.QPN))
	p[35], p[39] = r.ResponderResources, r.InitiatorDepth
	p[43] = byte(r.RemoteCMTimeout)<<3 | r.Transport&3<<1 | wire.Bit(r.FlowControl, 1)
	put24(p[44:], uint32(r.StartingPSN))
	p[47] = byte(r.LocalCMTimeout)<<3 | r.RetryCount&7
	be.PutUint16(p[48:], uint16(r.PKey))
	p[50] = byte(r.MTU)<<4 | r.RNRRetryCount&7
	p[51] = r.MaxCMRetries << 4
	be.PutUint16(p[52:], uint16(r.LocalLID))
	be.PutUint16(p[54:], uint16(r.RemoteLID))
	copy(p[56:], r.LocalGID[:])
	copy(p[72:], r.RemoteGID[:])
	be.PutUint32(p[88:], r.FlowLabel<<12)
	p[92] = r.TrafficClass
	p[93] = r.HopLimit
	p[94] = r.SL << 4
	p[95] = byte(r.ACKTimeout) << 3
	copy(p[140:], r.Private)
	return b
}

// Parse decodes a REQ.
func (r *REQ) Parse(b []byte) error {
	var ids CommIDs
	if err := ids.Parse(b); err != nil {
		return err
	}
	*r = REQ{
		CommIDs:            CommIDs{Local: ids.Local},
		ServiceID:          ServiceID(be.Uint64(b[8:])),
		CAGUID:             GUID(be.Uint64(b[16:])),
		QPN:                QPN(get24(b[32:])),
		ResponderResources: b[35],
		InitiatorDepth:     b[39],
		RemoteCMTimeout:    Timeout(b[43] >> 3),
		Transport:          b[43] >> 1 & 3,
		FlowControl:        b[43]&1 != 0,
		StartingPSN:        PSN(get24(b[44:])),
		LocalCMTimeout:     Timeout(b[47] >> 3),
		RetryCount:         b[47] & 7,
		PKey:               PKey(be.Uint16(b[48:])),
		MTU:                MTU(b[50] >> 4),
		RNRRetryCount:      b[50] & 7,
		MaxCMRetries:       b[51] >> 4,
		LocalLID:           LID(be.Uint16(b[52:])),
		RemoteLID:          LID(be.Uint16(b[54:])),
		LocalGID:           GID(b[56:]),
		RemoteGID:          GID(b[72:]),
		FlowLabel:          be.Uint32(b[88:]) >> 12,
		TrafficClass:       b[92],
		HopLimit:           b[93],
		SL:                 b[94] >> 4,
		ACKTimeout:         Timeout(b[95] >> 3),
		Private:            b[140:MADDataLen],
	}
	return nil
}
