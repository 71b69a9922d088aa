// Package hexid reads identifiers as people paste them: in either case, with or without 0x and colons,
// and with the labels that targets' tools put before them.
package hexid

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// ServicePrefix precedes the id_ext in the name of a service entry.
const ServicePrefix = "srp.t10:"

// labelled matches a whole GUID or GID after a label: COMSTAR's eui., targetcli's ib. and naa., or a service name's.
var labelled = lazyregexp.New(`^(?:eui\.|ib\.|naa\.|srp\.t10:)((?::?[0-9a-f]{2}){8}|(?::?[0-9a-f]{2}){16})$`)

// Digits returns the hex digits of s, or "" if it is no identifier. Groups between colons
// must all have 2, 4 or 16 digits, or their values would be ambiguous. COMSTAR writes a port ID with 16.
func Digits(s string) string {
	s = strings.ToLower(strings.TrimSpace(s))
	if match := labelled.FindStringSubmatch(s); match != nil {
		s = match[1]
	}
	groups := strings.Split(strings.TrimPrefix(s, "0x"), ":")
	width := len(groups[0])
	uneven := slices.ContainsFunc(groups, func(g string) bool { return len(g) != width })
	if len(groups) > 1 && (uneven || width != 2 && width != 4 && width != 16) {
		return ""
	}
	digits := strings.Join(groups, "")
	if strings.Trim(digits, "0123456789abcdef") != "" {
		return ""
	}
	return digits
}

// Parse reads an identifier that fits T. Leading zeroes may be left out.
func Parse[T ~uint16 | ~uint64](s string) (T, error) {
	digits := Digits(s)
	limit := 2 * binary.Size(T(0))
	if digits == "" || len(digits) > limit {
		return 0, fmt.Errorf("%.64q is not a hex number of up to %d digits", s, limit)
	}
	b, err := hex.DecodeString(strings.Repeat("0", 16-len(digits)) + digits)
	return T(binary.BigEndian.Uint64(b)), err
}

// GID reads 32 hex digits, or an IP address.
func GID(s string) (ib.GID, error) {
	if b, err := hex.DecodeString(Digits(s)); err == nil && len(b) == len(ib.GID{}) {
		return ib.GID(b), nil
	}
	if addr, err := netip.ParseAddr(strings.TrimSpace(s)); err == nil && addr.Zone() == "" {
		return addr.As16(), nil
	}
	return ib.GID{}, fmt.Errorf("%.64q is not a GID of 32 hex digits", s)
}

// Class reads an io_class. Old Windows code spells the old class ff.
func Class(s string) (ib.IOClass, error) {
	switch class, err := Parse[ib.IOClass](s); {
	case err == nil && class == srp.ClassRev16:
		return class, nil
	case err == nil && (class == srp.ClassRev10 || class == 0xff):
		return srp.ClassRev10, nil
	}
	return 0, fmt.Errorf("%.64q is neither of SRP's classes, 0100 and ff00", s)
}

// PKey reads a partition key.
func PKey(s string) (ib.PKey, error) {
	key, err := Parse[ib.PKey](s)
	if err == nil && key.Partition() == 0 {
		return 0, fmt.Errorf("%.64q names no partition; the default is ffff", s)
	}
	return key, err
}
