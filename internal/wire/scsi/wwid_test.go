package scsi_test

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
)

func designator(kind byte, id string) []byte { return append([]byte{1, kind, 0, byte(len(id))}, id...) }

func binaryDesignator(kind, fill byte, n int) []byte {
	return designator(kind, string(bytes.Repeat([]byte{fill}, n)))
}

const iqn = "iqn.2001-04.com.example:d1"

// ranked has designators from the one that Linux likes best.
var ranked = []struct {
	wwid  string
	bytes []byte
}{
	{iqn, designator(8, iqn+"\x00\x00")},
	{"naa." + strings.Repeat("66", 16), binaryDesignator(3, 0x66, 16)},
	{"eui." + strings.Repeat("e1", 16), binaryDesignator(2, 0xe1, 16)},
	{"eui." + strings.Repeat("e2", 12), binaryDesignator(2, 0xe2, 12)},
	{"naa." + strings.Repeat("55", 8), binaryDesignator(3, 0x55, 8)},
	{"eui." + strings.Repeat("e3", 8), binaryDesignator(2, 0xe3, 8)},
	{`t10.ACME    d\e\001\0`, designator(1, "ACME    d\x1b\x01\x00  ")},
	{"naa." + strings.Repeat("22", 8), binaryDesignator(3, 0x22, 8)}, // which Linux would not take
}

func wwidOf(t *testing.T, designators ...[]byte) string {
	t.Helper()
	wwid, err := scsi.ParseWWID(slices.Concat(designators...))
	check.NoError(t, err)
	return wwid
}

func TestWWIDIsLinuxs(t *testing.T) {
	port := binaryDesignator(0x13, 0x6f, 16)
	check.Equal(t, wwidOf(t, port), "")
	for i, better := range ranked {
		check.Equal(t, wwidOf(t, port, better.bytes, port), better.wwid)
		for _, worse := range ranked[i+1:] {
			check.Equal(t, wwidOf(t, better.bytes, worse.bytes), better.wwid)
			check.Equal(t, wwidOf(t, worse.bytes, better.bytes), better.wwid)
		}
	}
	check.Equal(t, wwidOf(t, binaryDesignator(3, 0x61, 16), ranked[1].bytes), ranked[1].wwid) // the later of equals
	check.Equal(t, wwidOf(t, ranked[1].bytes, designator(8, "iqn.short")), ranked[1].wwid)
	_, err := scsi.ParseWWID(ranked[0].bytes[:6])
	check.ErrorIs(t, err, wire.ErrTruncated)
}

func TestAUnitKeepsItsFormerWWID(t *testing.T) {
	body := slices.Concat(ranked[6].bytes, ranked[4].bytes, ranked[2].bytes, binaryDesignator(0x13, 0x6f, 16))
	check.Equal(t, wwidOf(t, body), ranked[2].wwid)
	check.Equal(t, scsi.FormerWWID(body), ranked[4].wwid)
	for wwid, want := range map[string]bool{
		ranked[2].wwid: true, ranked[4].wwid: true, ranked[6].wwid: true, "t10.ACME    d\ufffd\ufffd": true,
		ranked[1].wwid: false, "naa." + strings.Repeat("6f", 16): false, "": false,
	} {
		check.That(t, scsi.HasWWID(body, wwid) == want, "%q: want %v", wwid, want)
	}
	check.That(t, scsi.HasWWID(nil, ""), "a unit without a name is not itself")
}

func TestGeometry(t *testing.T) {
	wiretest.Golden(t, []byte{7: 9, 10: 2, 13: 3, 14: 0x41, 15: 7, 31: 0}, 16, scsi.Capacity{
		LastLBA: 9, BlockSize: 512, ReadsZeroes: true, PhysicalShift: 3, LowestAligned: 0x107,
	})
}
