package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// reservationResult is a disk after any of the reservation commands.
type reservationResult struct {
	WWID       string `json:"wwid"`
	Generation uint32 `json:"generation"`
	// Reservation is null if there is none.
	Reservation *reservationJSON `json:"reservation"`
	Keys        []keyJSON        `json:"keys"`
	// Key is this host's.
	Key    string                `json:"key,omitempty"`
	Fenced bool                  `json:"fenced"`
	Paths  []reservationPathJSON `json:"paths"`
}

type reservationJSON struct {
	Type       string `json:"type"`
	TypeNumber uint8  `json:"type_number"`
	// Holder is empty if all registrants hold it.
	Holder string `json:"holder,omitempty"`
}

type keyJSON struct {
	Key           string `json:"key"`
	Registrations int    `json:"registrations"`
}

type reservationPathJSON struct {
	Path         string                   `json:"path"`
	Address      string                   `json:"address"`
	Up           bool                     `json:"up"`
	Registration reservation.Registration `json:"registration"`
}

func formatKey(key scsi.ReservationKey) string {
	if key == 0 {
		return ""
	}
	return fmt.Sprintf("%#x", uint64(key))
}

func describeReservation(wwid string, s reservation.Status) reservationResult {
	r := reservationResult{
		WWID: wwid, Generation: s.Generation, Keys: []keyJSON{}, Key: formatKey(s.Key), Fenced: s.Fenced,
	}
	if s.Type != 0 {
		r.Reservation = &reservationJSON{reservation.TypeName(s.Type), uint8(s.Type), formatKey(s.Holder)}
	}
	for i, key := range s.Keys {
		if i == 0 || key != s.Keys[i-1] {
			r.Keys = append(r.Keys, keyJSON{Key: formatKey(key)})
		}
		r.Keys[len(r.Keys)-1].Registrations++
	}
	for _, p := range s.Paths {
		r.Paths = append(r.Paths, reservationPathJSON{p.Name, p.Address, p.Up, p.Registration})
	}
	return r
}

func (r reservationResult) writeText(w io.Writer) {
	fmt.Fprintf(w, "Disk:\t%s\n", cmp.Or(r.WWID, "no WWID"))
	held := "none"
	if r.Reservation != nil {
		held = fmt.Sprintf("%s, held by %s", r.Reservation.Type, cmp.Or(r.Reservation.Holder, "all registered hosts"))
	}
	fmt.Fprintf(w, "Reservation:\t%s\n", held)
	var keys []string
	for _, k := range r.Keys {
		keys = append(keys, fmt.Sprintf("%s (%d)", k.Key, k.Registrations))
	}
	fmt.Fprintf(w, "Keys:\t%s\n", cmp.Or(strings.Join(keys, ", "), "none"))
	fmt.Fprintf(w, "Generation:\t%d\n", r.Generation)
	own := cmp.Or(r.Key, "has not registered since the boot")
	if r.Fenced {
		own += ", fenced"
	}
	fmt.Fprintf(w, "This host:\t%s\n\nPATH\tADDRESS\tSTATE\tREGISTRATION\n", own)
	for _, p := range r.Paths {
		state := "down"
		if p.Up {
			state = "up"
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", p.Path, p.Address, state, strings.ReplaceAll(string(p.Registration), "_", " "))
	}
}

// warnOfGaps logs what an action that has worked leaves undone.
func (a *app) warnOfGaps(action reservation.Action, s reservation.Status, frontend backend.Frontend) {
	if action == reservation.Preempt && s.Type == 0 {
		a.log.Warn().Msg("the disk has no reservation, so that host can still write; run `srpinit reservation reserve`")
	}
	next := "it carries no I/O until the daemon has registered it"
	if frontend == backend.Kernel {
		next = "run `srpinit reservation register` when it is back, or a reservation will fail its writes"
	}
	for _, p := range s.Paths {
		changed := action == reservation.Register || action == reservation.Release
		if changed && s.Key != 0 && p.Registration == reservation.Unregistered {
			a.log.Warn().Str("path", p.Name).Str("address", p.Address).Msg("a path cannot be registered now; " + next)
		}
	}
}
