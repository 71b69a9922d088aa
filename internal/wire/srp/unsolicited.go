package srp

import "github.com/srpinit/srpinit/internal/wire/scsi"

// CredReq changes the initiator's credits. It wants a CRED_RSP with the same tag.
type CredReq struct {
	Tag     Tag
	Credits int32
}

// Append encodes r.
func (r *CredReq) Append(b []byte) []byte {
	b, p := start(b, TypeCredReq, r.Tag, headerLen)
	be.PutUint32(p[4:], uint32(r.Credits))
	return b
}

// Parse decodes an SRP_CRED_REQ.
func (r *CredReq) Parse(b []byte) error {
	tag, err := expect("SRP_CRED_REQ", b, TypeCredReq, headerLen)
	if err != nil {
		return err
	}
	*r = CredReq{tag, int32(be.Uint32(b[4:]))}
	return nil
}

// AERReq reports an asynchronous event. It wants an AER_RSP with the same tag.
type AERReq struct {
	Tag     Tag
	Credits int32
	LUN     scsi.LUN
	Sense   []byte
}

const aerReqLen = 36

// Append encodes r.
func (r *AERReq) Append(b []byte) []byte {
	b, p := start(b, TypeAERReq, r.Tag, aerReqLen)
	be.PutUint32(p[4:], uint32(r.Credits))
	copy(p[20:], r.LUN[:])
	be.PutUint32(p[28:], uint32(len(r.Sense)))
	return append(b, r.Sense...)
}

// Parse decodes an SRP_AER_REQ.
func (r *AERReq) Parse(b []byte) error {
	tag, err := expect("SRP_AER_REQ", b, TypeAERReq, aerReqLen)
	if err != nil {
		return err
	}
	*r = AERReq{Tag: tag, Credits: int32(be.Uint32(b[4:])), LUN: scsi.LUN(b[20:])}
	r.Sense, _, err = take("sense data", b[aerReqLen:], be.Uint32(b[28:]))
	return err
}

// LogoutReason is why a target ended a channel.
type LogoutReason uint32

// The reasons that the embedded target gives.
const (
	LogoutUnspecified  LogoutReason = 0
	LogoutInvalidIU    LogoutReason = 2
	LogoutMultichannel LogoutReason = 4
)

var logoutText = map[LogoutReason]string{
	LogoutUnspecified:  "no reason given",
	LogoutInvalidIU:    "invalid IU",
	LogoutMultichannel: "another login used the same initiator ID",
}

func (r LogoutReason) String() string { return coded(uint32(r), logoutText[r]) }

// TLogout ends a channel.
type TLogout struct {
	Tag    Tag
	Reason LogoutReason
}

// Append encodes l.
func (l *TLogout) Append(b []byte) []byte {
	b, p := start(b, TypeTLogout, l.Tag, headerLen)
	be.PutUint32(p[4:], uint32(l.Reason))
	return b
}

// Parse decodes an SRP_T_LOGOUT.
func (l *TLogout) Parse(b []byte) error {
	tag, err := expect("SRP_T_LOGOUT", b, TypeTLogout, headerLen)
	if err != nil {
		return err
	}
	*l = TLogout{tag, LogoutReason(be.Uint32(b[4:]))}
	return nil
}
