package scsi

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

// ReservationKey is the number with which an I_T nexus has registered. 0 is none.
type ReservationKey uint64

// ReservationType says whom a persistent reservation excludes, and from what. 0 is no reservation.
type ReservationType uint8

// The types. The last four admit every registered nexus. With the last two, each of those also holds the reservation.
const (
	WriteExclusive                 ReservationType = 1
	ExclusiveAccess                ReservationType = 3
	WriteExclusiveRegistrantsOnly  ReservationType = 5
	ExclusiveAccessRegistrantsOnly ReservationType = 6
	WriteExclusiveAllRegistrants   ReservationType = 7
	ExclusiveAccessAllRegistrants  ReservationType = 8
)

// Valid reports whether t is one of the six types.
func (t ReservationType) Valid() bool {
	return t == WriteExclusive || t == ExclusiveAccess || t.AdmitsRegistrants()
}

// AdmitsReaders reports whether any nexus may read.
func (t ReservationType) AdmitsReaders() bool {
	return t == WriteExclusive || t == WriteExclusiveRegistrantsOnly || t == WriteExclusiveAllRegistrants
}

// AdmitsRegistrants reports whether every registered nexus may read and write.
func (t ReservationType) AdmitsRegistrants() bool {
	return t == WriteExclusiveRegistrantsOnly || t == ExclusiveAccessRegistrantsOnly || t.HeldByAll()
}

// HeldByAll reports whether every registered nexus holds the reservation.
func (t ReservationType) HeldByAll() bool {
	return t == WriteExclusiveAllRegistrants || t == ExclusiveAccessAllRegistrants
}

// The service actions of PERSISTENT RESERVE IN.
const (
	ActionReadKeys           = 0
	ActionReadReservation    = 1
	ActionReportCapabilities = 2
	ActionReadFullStatus     = 3
)

// The service actions of PERSISTENT RESERVE OUT.
const (
	ActionRegister          = 0
	ActionReserve           = 1
	ActionRelease           = 2
	ActionClear             = 3
	ActionPreempt           = 4
	ActionPreemptAndAbort   = 5
	ActionRegisterAndIgnore = 6
)

// ReserveIn returns a PERSISTENT RESERVE IN that asks for n bytes.
func ReserveIn(action uint8, n uint16) CDB {
	return CDB{byte(OpReserveIn), action, 7: byte(n >> 8), 8: byte(n)}
}

// ReserveOut returns a PERSISTENT RESERVE OUT for the whole unit. Its data is a [ReserveParameters].
func ReserveOut(action uint8, t ReservationType) CDB {
	return CDB{byte(OpReserveOut), action, byte(t), 8: ReserveParametersLen}
}

// ReservationType returns the type that a PERSISTENT RESERVE OUT names. It is invalid unless the scope is the unit.
func (c *CDB) ReservationType() ReservationType { return ReservationType(c[2]) }

// ReserveParametersLen is the size of the basic parameter list.
const ReserveParametersLen = 24

// ReserveParameters is the parameter list of PERSISTENT RESERVE OUT.
type ReserveParameters struct {
	// Key is the sender's own. ActionKey is the one to register or to preempt.
	Key, ActionKey ReservationKey
	// Flags holds SPEC_I_PT, ALL_TG_PT and APTPL.
	Flags uint8
}

// The flags of a registration: APTPL keeps it through a power loss, and ALL_TG_PT makes it on every target port.
const (
	RegisterPersistently = 0x01
	RegisterOnAllPorts   = 0x04
)

// Append encodes p.
func (p *ReserveParameters) Append(b []byte) []byte {
	b, list := wire.Extend(b, ReserveParametersLen)
	be.PutUint64(list, uint64(p.Key))
	be.PutUint64(list[8:], uint64(p.ActionKey))
	list[20] = p.Flags
	return b
}

// Parse decodes the basic parameter list.
func (p *ReserveParameters) Parse(b []byte) error {
	if err := wire.Need("reservation parameters", b, ReserveParametersLen); err != nil {
		return err
	}
	*p = ReserveParameters{Key: ReservationKey(be.Uint64(b)), ActionKey: ReservationKey(be.Uint64(b[8:])), Flags: b[20]}
	return nil
}

const (
	reserveInHeaderLen = 8
	keyLen             = 8
	reservationLen     = 16
)

// ReserveInLen returns the size of the whole answer to READ KEYS, READ RESERVATION or READ FULL STATUS that starts
// in b, or 0 without a header.
func ReserveInLen(b []byte) int64 {
	if len(b) < reserveInHeaderLen {
		return 0
	}
	return reserveInHeaderLen + int64(be.Uint32(b[4:]))
}

// reserveInBody returns what follows the header of a whole answer to PERSISTENT RESERVE IN.
func reserveInBody(what string, b []byte) ([]byte, error) {
	if err := wire.Need(what, b, reserveInHeaderLen); err != nil {
		return nil, err
	}
	n, body := be.Uint32(b[4:]), b[reserveInHeaderLen:]
	if int64(n) > int64(len(body)) {
		return nil, fmt.Errorf("%s: %d of %d bytes: %w", what, len(body), n, wire.ErrTruncated)
	}
	return body[:n], nil
}

// RegisteredKeys is the answer to READ KEYS.
type RegisteredKeys struct {
	// Generation counts the commands that have changed the registrations.
	Generation uint32
	Keys       []ReservationKey
}

// Append encodes k.
func (k *RegisteredKeys) Append(b []byte) []byte {
	b = be.AppendUint32(b, k.Generation)
	b = be.AppendUint32(b, uint32(keyLen*len(k.Keys)))
	for _, key := range k.Keys {
		b = be.AppendUint64(b, uint64(key))
	}
	return b
}

// Parse decodes a whole answer.
func (k *RegisteredKeys) Parse(b []byte) error {
	body, err := reserveInBody("registered keys", b)
	if err != nil {
		return err
	}
	*k = RegisteredKeys{Generation: be.Uint32(b)}
	for ; len(body) >= keyLen; body = body[keyLen:] {
		k.Keys = append(k.Keys, ReservationKey(be.Uint64(body)))
	}
	return nil
}

// Reservation is the answer to READ RESERVATION.
type Reservation struct {
	Generation uint32
	Type       ReservationType
	// Key is the holder's, or 0 if all registrants hold the reservation.
	Key ReservationKey
}

// Append encodes r.
func (r *Reservation) Append(b []byte) []byte {
	b = be.AppendUint32(b, r.Generation)
	if r.Type == 0 {
		return be.AppendUint32(b, 0)
	}
	b = be.AppendUint32(b, reservationLen)
	b, body := wire.Extend(b, reservationLen)
	be.PutUint64(body, uint64(r.Key))
	body[13] = byte(r.Type)
	return b
}

// Parse decodes a whole answer.
func (r *Reservation) Parse(b []byte) error {
	body, err := reserveInBody("reservation", b)
	if err != nil {
		return err
	}
	*r = Reservation{Generation: be.Uint32(b)}
	if len(body) == 0 {
		return nil
	}
	if err := wire.Need("reservation", body, reservationLen); err != nil {
		return err
	}
	r.Key, r.Type = ReservationKey(be.Uint64(body)), ReservationType(body[13]&0xf)
	if r.Type == 0 {
		return fmt.Errorf("reservation of type 0: %w", wire.ErrMalformed)
	}
	return nil
}

// ReserveCapabilitiesLen is the size of the answer to REPORT CAPABILITIES.
const ReserveCapabilitiesLen = 8

// ReserveCapabilities is the answer to REPORT CAPABILITIES.
type ReserveCapabilities struct {
	// AllPorts and CanPersist say that the unit accepts RegisterOnAllPorts and RegisterPersistently.
	AllPorts, CanPersist bool
	// Persists says that the last registration asked for the latter.
	Persists bool
}

// Append encodes c as from a unit that has all six types.
func (c *ReserveCapabilities) Append(b []byte) []byte {
	const typeMaskValid = 0x80
	options := wire.Bit(c.AllPorts, RegisterOnAllPorts) | wire.Bit(c.CanPersist, RegisterPersistently)
	return append(b, 0, ReserveCapabilitiesLen, options, typeMaskValid|wire.Bit(c.Persists, 1), 0xea, 0x01, 0, 0)
}

// Parse decodes the answer.
func (c *ReserveCapabilities) Parse(b []byte) error {
	if err := wire.Need("reservation capabilities", b, ReserveCapabilitiesLen); err != nil {
		return err
	}
	*c = ReserveCapabilities{
		AllPorts: b[2]&RegisterOnAllPorts != 0, CanPersist: b[2]&RegisterPersistently != 0, Persists: b[3]&1 != 0,
	}
	return nil
}
