package ib

import "github.com/srpinit/srpinit/internal/wire"

// REP accepts a connection.
type REP struct {
	CommIDs
	QPN QPN
	// StartingPSN is the first PSN that the sender expects to receive.
	StartingPSN        PSN
	ResponderResources uint8
	InitiatorDepth     uint8
	ACKDelay           Timeout
	FlowControl        bool
	RNRRetryCount      uint8
	CAGUID             GUID
	Private            []byte
}

// Append encodes r.
func (r *REP) Append(b []byte) []byte {
	b, p := r.start(b)
	put24(p[12:], uint32(r.QPN))
	put24(p[20:], uint32(r.StartingPSN))
	p[24], p[25] = r.ResponderResources, r.InitiatorDepth
	p[26] = byte(r.ACKDelay)<<3 | wire.Bit(r.FlowControl, 1)
	p[27] = r.RNRRetryCount << 5
	be.PutUint64(p[28:], uint64(r.CAGUID))
	copy(p[36:], r.Private)
	return b
}

// Parse decodes a REP.
func (r *REP) Parse(b []byte) error {
	var ids CommIDs
	if err := ids.Parse(b); err != nil {
		return err
	}
	*r = REP{
		CommIDs:            ids,
		QPN:                QPN(get24(b[12:])),
		StartingPSN:        PSN(get24(b[20:])),
		ResponderResources: b[24],
		InitiatorDepth:     b[25],
		ACKDelay:           Timeout(b[26] >> 3),
		FlowControl:        b[26]&1 != 0,
		RNRRetryCount:      b[27] >> 5,
		CAGUID:             GUID(be.Uint64(b[28:])),
		Private:            b[36:MADDataLen],
	}
	return nil
}
