// Package join decides whether two services are paths to the same disks.
//
// To join two different disks would scatter writes over both, and a clone can have the WWID and the size of its origin.
// So an equal WWID is never enough. The caller offers only services that one login or one config target has named.
package join

import (
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// Service is the disks that one pair of port IDs leads to. Their sizes must be fresh, as a LUN may have grown.
// A size is zero if the port does not tell. The disk checks it before it uses that path.
type Service struct {
	Controller mad.GUID
	Disks      []session.Info
}

// Pair is one disk's LUN on each of two services.
type Pair struct{ First, Second uint64 }

// Why services are not joined.
var (
	// ErrUnrelated says that they have no WWID in common.
	ErrUnrelated = errors.New("they have no disk in common")
	// ErrUnvouched says that they could be joined if the user vouched for the WWIDs.
	ErrUnvouched = errors.New("it may be a clone")
)

// Match returns the disks that both services have, or why they must stay apart.
// vouched says that the user knows a WWID to name one disk, behind any controller and at any LUN.
//
// Joined services number their disks as the first does, and the second's other disks keep their numbers.
// So Match also fails if one number would stand for two disks.
func Match(first, second Service, vouched bool) ([]Pair, error) {
	if !slices.ContainsFunc(second.Disks, func(d session.Info) bool { return len(first.named(d.WWID)) > 0 }) {
		return nil, ErrUnrelated
	}
	var pairs []Pair
	var doubt error
	for _, d := range second.Disks {
		twin, found, err := twinOf(d, first, second)
		if err != nil {
			return nil, err
		}
		if !found {
			continue
		}
		pairs = append(pairs, Pair{twin.Number, d.Number})
		if doubt == nil {
			doubt = doubtAbout(twin, d, first.Controller == second.Controller)
		}
	}
	if doubt != nil && !vouched {
		return nil, doubt
	}
	return pairs, nil
}

// twinOf returns the disk of first that second's d may be. It fails if d is neither that, nor can keep its number.
func twinOf(d session.Info, first, second Service) (twin session.Info, found bool, err error) {
	sameNumber := func(other session.Info) bool { return other.Number == d.Number }
	candidates := first.named(d.WWID)
	switch i := slices.IndexFunc(candidates, sameNumber); {
	case i >= 0:
		twin = candidates[i]
	case len(candidates) == 1 && len(second.named(d.WWID)) == 1:
		twin = candidates[0]
	case len(candidates) > 0:
		return twin, false, fmt.Errorf("several LUNs of one service have the WWID %s", d.WWID)
	case d.WWID == "":
		return twin, false, fmt.Errorf("LUN %d has no WWID", d.Number)
	case !slices.ContainsFunc(first.Disks, sameNumber):
		return twin, false, nil
	default:
		return twin, false, fmt.Errorf("LUN %d is another disk on each", d.Number)
	}
	sized := twin.Size != 0 && d.Size != 0
	if sized && (twin.BlockSize != d.BlockSize || twin.Size != d.Size) {
		return twin, false, fmt.Errorf("%s has %d bytes in blocks of %d on one, and %d in blocks of %d on the other",
			d.WWID, twin.Size, twin.BlockSize, d.Size, d.BlockSize)
	}
	return twin, true, nil
}

// doubtAbout returns why only the user can tell that two LUNs with one WWID and one size are one disk, or nil.
func doubtAbout(a, b session.Info, oneController bool) error {
	switch {
	case !oneController:
		return fmt.Errorf("%s is behind two IOC GUIDs, so %w", a.WWID, ErrUnvouched)
	case a.Number != b.Number:
		return fmt.Errorf("%s is LUN %d on one and LUN %d on the other, so %w", a.WWID, a.Number, b.Number, ErrUnvouched)
	}
	return nil
}

// named returns the disks that have a WWID. No disk has the empty one.
func (s Service) named(wwid string) []session.Info {
	return slices.DeleteFunc(slices.Clone(s.Disks), func(d session.Info) bool { return wwid == "" || d.WWID != wwid })
}
