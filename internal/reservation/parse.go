package reservation

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// ParseKey reads a key. It is hexadecimal, with or without 0x, as sg_persist and mpathpersist take it.
func ParseKey(text string) (scsi.ReservationKey, error) {
	digits := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "0x")
	key, err := strconv.ParseUint(digits, 16, 64)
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

// ParseType reads a type's name or number.
func ParseType(text string) (scsi.ReservationType, error) {
	words := strings.FieldsFunc(strings.ToLower(text), func(r rune) bool { return strings.ContainsRune(" _-,", r) })
	text = strings.Join(words, "-")
	for t, name := range typeNames {
		if text == name || text == strconv.Itoa(int(t)) {
			return t, nil
		}
	}
	return 0, fmt.Errorf("a type is 1, 3, 5, 6, 7 or 8, or a name such as %s", TypeName(DefaultType))
}
