package ib

import "fmt"

// RejectReason is why a connection manager refused.
type RejectReason uint16

// The reasons that we send or act on.
const (
	RejectNoQP               RejectReason = 1
	RejectNoResources        RejectReason = 3
	RejectTimeout            RejectReason = 4
	RejectUnsupported        RejectReason = 5
	RejectInvalidCommID      RejectReason = 6
	RejectInvalidServiceID   RejectReason = 8
	RejectInvalidTransport   RejectReason = 9
	RejectStale              RejectReason = 10
	RejectInvalidGID         RejectReason = 12
	RejectCMRedirect         RejectReason = 24
	RejectPortRedirect       RejectReason = 25
	RejectInvalidMTU         RejectReason = 26
	RejectResponderResources RejectReason = 27
	RejectConsumer           RejectReason = 28
)

var rejectText = map[RejectReason]string{
	RejectNoQP:               "no queue pair available",
	RejectNoResources:        "no resources",
	RejectTimeout:            "timed out",
	RejectUnsupported:        "unsupported request",
	RejectInvalidCommID:      "unknown connection",
	RejectInvalidServiceID:   "nothing listens on that service",
	RejectInvalidTransport:   "invalid transport type",
	RejectStale:              "stale connection",
	RejectInvalidGID:         "bad GID, unknown P_Key or no route back",
	RejectCMRedirect:         "redirected to another connection manager",
	RejectPortRedirect:       "redirected to another port",
	RejectInvalidMTU:         "path MTU too large",
	RejectResponderResources: "too few responder resources",
	RejectConsumer:           "refused by the service",
}

func (r RejectReason) String() string {
	if text, ok := rejectText[r]; ok {
		return fmt.Sprintf("%d (%s)", uint16(r), text)
	}
	return fmt.Sprint(uint16(r))
}

const maxARILen = 72

// REJ refuses a REQ or a REP.
type REJ struct {
	CommIDs
	Subject Subject
	Reason  RejectReason
	// ARI is the additional reject information, whose meaning depends on Reason.
	ARI     []byte
	Private []byte
}

// Append encodes r.
func (r *REJ) Append(b []byte) []byte {
	b, p := r.start(b)
	p[8] = byte(r.Subject) << 6
	p[9] = byte(copy(p[12:12+maxARILen], r.ARI)) << 1
	be.PutUint16(p[10:], uint16(r.Reason))
	copy(p[84:], r.Private)
	return b
}

// Parse decodes a REJ.
func (r *REJ) Parse(b []byte) error {
	var ids CommIDs
	if err := ids.Parse(b); err != nil {
		return err
	}
	*r = REJ{
		CommIDs: ids,
		Subject: Subject(b[8] >> 6),
		Reason:  RejectReason(be.Uint16(b[10:])),
		ARI:     b[12 : 12+min(b[9]>>1, maxARILen)],
		Private: b[84:MADDataLen],
	}
	return nil
}
