package reservation

import (
	"context"
	"slices"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Status is a disk's reservation and registrations, and this host's part in them.
type Status struct {
	Generation uint32
	// Keys has one entry for each registration, in order.
	Keys []scsi.ReservationKey
	// Type is zero without a reservation. Holder is zero if all registrants hold it.
	Type   scsi.ReservationType
	Holder scsi.ReservationKey
	// Key is the one that this host has registered, or zero. Fenced says that it has been removed since.
	Key    scsi.ReservationKey
	Fenced bool
	Paths  []PathStatus
}

// PathStatus is what this host remembers of one path. To ask the target would change the generation.
type PathStatus struct {
	Name, Address string
	Up            bool
	Registration  Registration
}

// Registration says whether a path has this host's key.
type Registration string

// The states of a path.
const (
	Registered   Registration = "registered"
	Unregistered Registration = "unregistered"
	InDoubt      Registration = "in_doubt"
	// Unknown is that of a host that has not registered since its boot, or some of whose registrations have gone.
	Unknown Registration = "unknown"
)

func (o *operation) status(ctx context.Context) (Status, error) {
	var keys keyList
	var held scsi.Reservation
	err := onAny(o.paths, func(p Path) (err error) {
		keys, err = readKeys(ctx, p)
		if err == nil {
			held, err = readReservation(ctx, p)
		}
		return err
	})
	if err != nil {
		return Status{}, err
	}
	s := Status{
		Generation: keys.Generation, Keys: slices.Sorted(slices.Values(keys.Keys)), Type: held.Type, Holder: held.Key,
		Key: o.Key, Fenced: o.Lost || o.Count > 0 && keys.count(o.Key) == 0,
	}
	for _, p := range o.paths {
		s.Paths = append(s.Paths, PathStatus{p.Name, p.Address, p.Up, o.registration(p, keys)})
	}
	return s, nil
}

func (o *operation) registration(p Path, keys keyList) Registration {
	count := keys.count(o.Key)
	switch {
	case p.ID() == o.Doubt:
		return InDoubt
	case len(keys.Keys) == 0, o.Key != 0 && count == 0:
		return Unregistered
	case o.Count == 0, o.Lost, count < o.Count:
		return Unknown
	case o.registered(p):
		return Registered
	}
	return Unregistered
}
