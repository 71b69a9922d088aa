// Package gidtable reads the GID table of a RoCE port from sysfs.
package gidtable

import (
	"iter"
	"math"
	"net/netip"
	"strconv"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Type is the version of RoCE that a GID is for, as sysfs spells it.
type Type string

// The types.
const (
	RoCEv1 Type = "IB/RoCE v1"
	RoCEv2 Type = "RoCE v2"
)

// Entry is a slot that is in use.
type Entry struct {
	Slot uint8
	Type Type
	// GID is an IP address of the port.
	GID [16]byte
}

// Read yields the entries of the port in a directory, from as many slots as a umad header can name.
// Each slot is a file to read.
func Read(port string) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		for slot := range math.MaxUint8 + 1 {
			d, name := sysfs.At(port), strconv.Itoa(slot)
			kind := Type(d.Text("gid_attrs/types/" + name))
			if d.Err != nil { // the slot is free
				continue
			}
			gid := sysfs.Parse(d, "gids/"+name, netip.ParseAddr)
			if d.Err == nil && !yield(Entry{uint8(slot), kind, gid.As16()}) {
				return
			}
		}
	}
}
