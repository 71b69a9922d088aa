package api

// OpReservation runs Reservation on the disk of the session Name whose number is the one of LUNs.
// A client must not repeat one that changes something: the cluster may have fenced the host in between.
// A daemon of the first release lacks it.
const OpReservation Operation = "reservation"

// ReservationRequest is one of the reservation commands.
type ReservationRequest struct {
	// WWID is that of the disk that the client means.
	WWID    string `json:"WWID"`
	Action  string `json:"Action"`
	Key     uint64 `json:"Key,omitempty"`
	Victim  uint64 `json:"Victim,omitempty"`
	Abort   bool   `json:"Abort,omitempty"`
	Type    uint8  `json:"Type,omitempty"`
	Persist bool   `json:"Persist,omitempty"`
	Force   bool   `json:"Force,omitempty"`
}

// ReservationStatus is a disk's reservation and registrations, and this host's part in them.
type ReservationStatus struct {
	Generation uint32            `json:"Generation"`
	Keys       []uint64          `json:"Keys"`
	Type       uint8             `json:"Type"`
	Holder     uint64            `json:"Holder"`
	Key        uint64            `json:"Key"`
	Fenced     bool              `json:"Fenced"`
	Paths      []ReservationPath `json:"Paths"`
}

// ReservationPath says whether one path is registered.
type ReservationPath struct {
	Name         string `json:"Name"`
	Address      string `json:"Address"`
	Up           bool   `json:"Up"`
	Registration string `json:"Registration"`
}
