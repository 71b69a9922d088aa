package scsi

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
)

// Registrant is one I_T nexus that has registered a key.
type Registrant struct {
	Key ReservationKey
	// Holder says that it holds the reservation.
	Holder bool
	// AllPorts says that it has registered on every target port. Otherwise Port is the relative identifier of its one.
	AllPorts bool
	Port     uint16
	// Initiator is the SRP initiator port ID. It is zero for a host that uses another protocol.
	Initiator [16]byte
}

// FullStatus is the answer to READ FULL STATUS.
type FullStatus struct {
	Generation  uint32
	Registrants []Registrant
}

// From SPC-4, 6.16.5 and 7.6.4.5.
const (
	registrantLen     = 24
	srpTransportIDLen = 24
	protocolSRP       = 4
	flagHolder        = 0x01
	flagAllPorts      = 0x02
)

// Append encodes s.
func (s *FullStatus) Append(b []byte) []byte {
	b = be.AppendUint32(b, s.Generation)
	b = be.AppendUint32(b, uint32((registrantLen+srpTransportIDLen)*len(s.Registrants)))
	for _, r := range s.Registrants {
		var p []byte
		b, p = wire.Extend(b, registrantLen+srpTransportIDLen)
		be.PutUint64(p, uint64(r.Key))
		p[12] = wire.Bit(r.Holder, flagHolder) | wire.Bit(r.AllPorts, flagAllPorts)
		be.PutUint16(p[18:], r.Port)
		be.PutUint32(p[20:], srpTransportIDLen)
		p[registrantLen] = protocolSRP
		copy(p[registrantLen+8:], r.Initiator[:])
	}
	return b
}

// Parse decodes a whole answer.
func (s *FullStatus) Parse(b []byte) error {
	body, err := reserveInBody("full status", b)
	if err != nil {
		return err
	}
	*s = FullStatus{Generation: be.Uint32(b)}
	for len(body) > 0 {
		if err := wire.Need("registrant", body, registrantLen); err != nil {
			return err
		}
		n, id := be.Uint32(body[20:]), body[registrantLen:]
		if int64(n) > int64(len(id)) {
			return fmt.Errorf("transport ID: %d of %d bytes: %w", len(id), n, wire.ErrTruncated)
		}
		r := Registrant{
			Key: ReservationKey(be.Uint64(body)), Port: be.Uint16(body[18:]),
			Holder: body[12]&flagHolder != 0, AllPorts: body[12]&flagAllPorts != 0,
		}
		if n >= srpTransportIDLen && id[0]&0xf == protocolSRP {
			r.Initiator = [16]byte(id[8:])
		}
		s.Registrants = append(s.Registrants, r)
		body = id[n:]
	}
	return nil
}
