package convert

import (
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// EncodeReservationRequest converts a request for the disk with a WWID.
func EncodeReservationRequest(wwid string, r reservation.Request) api.ReservationRequest {
	return api.ReservationRequest{
		WWID: wwid, Action: string(r.Action), Key: uint64(r.Key), Victim: uint64(r.Victim), Abort: r.Abort,
		Type: uint8(r.Type), Persist: r.Persist, Force: r.Force,
	}
}

// DecodeReservationRequest is the inverse of [EncodeReservationRequest].
func DecodeReservationRequest(r api.ReservationRequest) reservation.Request {
	return reservation.Request{
		Action: reservation.Action(r.Action), Key: scsi.ReservationKey(r.Key), Victim: scsi.ReservationKey(r.Victim),
		Abort: r.Abort, Type: scsi.ReservationType(r.Type), Persist: r.Persist, Force: r.Force,
	}
}

// EncodeReservationStatus converts the result of such a request.
func EncodeReservationStatus(s reservation.Status) api.ReservationStatus {
	return api.ReservationStatus{
		Generation: s.Generation, Type: uint8(s.Type), Holder: uint64(s.Holder), Key: uint64(s.Key), Fenced: s.Fenced,
		Keys: Each(s.Keys, func(key scsi.ReservationKey) uint64 { return uint64(key) }),
		Paths: Each(s.Paths, func(p reservation.PathStatus) api.ReservationPath {
			return api.ReservationPath{Name: p.Name, Address: p.Address, Up: p.Up, Registration: string(p.Registration)}
		}),
	}
}

// DecodeReservationStatus is the inverse of [EncodeReservationStatus].
func DecodeReservationStatus(s api.ReservationStatus) reservation.Status {
	return reservation.Status{
		Generation: s.Generation, Type: scsi.ReservationType(s.Type), Holder: scsi.ReservationKey(s.Holder),
		Key: scsi.ReservationKey(s.Key), Fenced: s.Fenced,
		Keys: Each(s.Keys, func(key uint64) scsi.ReservationKey { return scsi.ReservationKey(key) }),
		Paths: Each(s.Paths, func(p api.ReservationPath) reservation.PathStatus {
			return reservation.PathStatus{
				Name: p.Name, Address: p.Address, Up: p.Up, Registration: reservation.Registration(p.Registration),
			}
		}),
	}
}
