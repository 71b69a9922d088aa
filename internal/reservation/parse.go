package reservation

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// ParseKey reads a key. It is hexadecimal, as sg_persist and mpathpersist take it, and may be written like a GUID.
func ParseKey(text string) (scsi.ReservationKey, error) {
	key, err := strconv.ParseUint(hexid.Digits(text), 16, 64)
	if err != nil {
		return 0, errors.New("a key has up to 16 hexadecimal digits, such as 0x1a2b")
	}
	if key == 0 {
		return 0, errors.New("0 is no key")
	}
	return scsi.ReservationKey(key), nil
}

var typeNames = map[scsi.ReservationType]string{
	scsi.WriteExclusive:                 "write-exclusive",
	scsi.ExclusiveAccess:                "exclusive-access",
	scsi.WriteExclusiveRegistrantsOnly:  "write-exclusive-registrants-only",
	scsi.ExclusiveAccessRegistrantsOnly: "exclusive-access-registrants-only",
	scsi.WriteExclusiveAllRegistrants:   "write-exclusive-all-registrants",
	scsi.ExclusiveAccessAllRegistrants:  "exclusive-access-all-registrants",
}

// TypeName returns the name of a type, or the number of one that has none.
func TypeName(t scsi.ReservationType) string {
	if name, ok := typeNames[t]; ok {
		return name
	}
	return strconv.Itoa(int(t))
}

// TypeNames returns the names of all types.
func TypeNames() []string { return slices.Sorted(maps.Values(typeNames)) }

// ParseType reads a type's number, its name, or the initials of that.
func ParseType(text string) (scsi.ReservationType, error) {
	text = strings.Join(typeWords(text), "")
	number, _ := strconv.ParseUint(strings.TrimPrefix(text, "0x"), 16, 8) // 0 and 255 are no types
	for t, name := range typeNames {
		words, initials := typeWords(name), ""
		for _, word := range words {
			initials += word[:1]
		}
		if number == uint64(t) || text == strings.Join(words, "") || text == initials {
			return t, nil
		}
	}
	return 0, fmt.Errorf("a type is 1, 3, 5, 6, 7 or 8, or a name such as %s", TypeName(DefaultType))
}

// typeWords splits a name at what may stand between its words. A number stays whole.
func typeWords(text string) []string {
	text = strings.ToLower(strings.TrimSpace(text))
	if strings.ContainsAny(text, "0123456789") {
		return []string{text}
	}
	return strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune(" _-,", r) })
}
