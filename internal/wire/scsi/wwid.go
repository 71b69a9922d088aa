package scsi

import (
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/wire"
)

// The designator types that can name a unit.
const (
	designatorT10  = 1
	designatorEUI  = 2
	designatorNAA  = 3
	designatorName = 8
)

// AppendNAA encodes the body of an identification page with one NAA designator.
func AppendNAA(b, naa []byte) []byte {
	return append(append(b, 1, designatorNAA, 0, byte(len(naa))), naa...)
}

// ParseWWID returns the name that Linux's sysfs gives to the unit with this body of an identification page.
// If Linux accepts none of its designators, it returns [FormerWWID]. The result is printable, and may be "".
func ParseWWID(page []byte) (string, error) {
	names, err := unitNames(page)
	var best unitName
	for _, n := range names {
		// Linux lets no text replace a longer designator, whatever their ranks.
		shorterText := (n.kind == designatorT10 || n.kind == designatorName) && len(n.id) < len(best.id)
		if n.rank() > 0 && n.rank() >= best.rank() && !shorterText {
			best = n
		}
	}
	if best.id == nil {
		return FormerWWID(page), err
	}
	return best.wwid(), nil
}

// FormerWWID returns the name that the first release gave to a unit, which records and config files may still have.
// It differs from [ParseWWID] only for a unit with several kinds of designator, or with just a vendor's text.
func FormerWWID(page []byte) string {
	names, _ := unitNames(page) // a page that cannot be read names nothing
	order := []uint8{designatorT10, designatorName, designatorEUI, designatorNAA}
	best, bestRank := "", 0
	for _, n := range names {
		rank := (slices.Index(order, n.kind) + 1) << 8
		if n.kind == designatorEUI || n.kind == designatorNAA {
			rank += len(n.id)
		}
		if rank > bestRank {
			best, bestRank = n.formerWWID(), rank
		}
	}
	return best
}

// HasWWID reports whether wwid is any of a unit's designators, as [ParseWWID] or [FormerWWID] would spell it.
// The empty one fits only a unit without a name.
func HasWWID(page []byte, wwid string) bool {
	names, err := unitNames(page)
	if wwid == "" {
		return err == nil && FormerWWID(page) == ""
	}
	return slices.ContainsFunc(names, func(n unitName) bool { return n.wwid() == wwid || n.formerWWID() == wwid })
}

// unitName is a designator of the unit itself. A port's differs from path to path.
type unitName struct {
	kind uint8
	id   []byte
}

func unitNames(b []byte) (names []unitName, err error) {
	for len(b) > 0 {
		if len(b) < 4 || len(b) < 4+int(b[3]) {
			return nil, fmt.Errorf("designator: %w", wire.ErrTruncated)
		}
		association, n := b[1]>>4&3, unitName{kind: b[1] & 0xf, id: b[4 : 4+int(b[3])]}
		b = b[4+len(n.id):]
		known := n.kind == designatorT10 || n.kind == designatorEUI || n.kind == designatorNAA || n.kind == designatorName
		if association == 0 && len(n.id) > 0 && known {
			names = append(names, n)
		}
	}
	return names, nil
}

// Linux's ranks for NAA designators by their first digit, and for EUI designators by their length.
var (
	naaRanks = map[byte]int{6: 8, 5: 5, 4: 4, 3: 1}
	euiRanks = map[int]int{16: 7, 12: 6, 8: 3}
)

// rank returns how much Linux prefers n. It never takes one of rank 0.
func (n unitName) rank() int {
	switch {
	case n.kind == designatorName:
		return 9
	case n.kind == designatorNAA && (len(n.id) == 8 || len(n.id) == 16):
		return naaRanks[n.id[0]>>4]
	case n.kind == designatorEUI:
		return euiRanks[len(n.id)]
	case n.kind == designatorT10:
		return 1
	}
	return 0
}

func (n unitName) wwid() string {
	if n.kind != designatorT10 {
		return n.formerWWID()
	}
	return wire.Printable(strings.TrimRight("t10."+escape(n.id), " "))
}

func (n unitName) formerWWID() string {
	switch n.kind {
	case designatorNAA:
		return "naa." + hex.EncodeToString(n.id)
	case designatorEUI:
		return "eui." + hex.EncodeToString(n.id)
	case designatorT10:
		return "t10." + wire.Text(n.id)
	}
	return wire.Text(n.id)
}

// escape spells control characters as Linux does: by their letters in C, or else in octal.
func escape(text []byte) string {
	const named, letters = "\x00\a\t\n\v\f\r\x1b", "0atnvfre"
	var b []byte
	for _, c := range text {
		switch i := strings.IndexByte(named, c); {
		case i >= 0:
			b = append(b, '\\', letters[i])
		case c < ' ' || c >= 0x7f && c < 0xa0:
			b = fmt.Appendf(b, `\%03o`, c)
		default:
			b = append(b, c)
		}
	}
	return string(b)
}
