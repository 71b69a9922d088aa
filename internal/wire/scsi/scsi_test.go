package scsi_test

import (
	"bytes"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
)

// answer returns Linux's last answer, for LUN 0, to a command whose CDB starts with prefix.
func answer(t *testing.T, prefix ...byte) (data []byte) {
	t.Helper()
	for _, x := range wiretest.Exchanges(t) {
		if scsi.LUN(x.Command[20:]).Number() == 0 && bytes.HasPrefix(x.Command[32:], prefix) {
			data = x.DataIn
		}
	}
	check.That(t, data != nil, "the capture has no command %x", prefix)
	return data
}

func page(t *testing.T, p scsi.Page) []byte {
	t.Helper()
	var v scsi.VPD
	check.NoError(t, v.Parse(answer(t, 0x12, 1, byte(p))))
	check.Equal(t, v.Page, p)
	return v.Body
}

func TestLinuxAnswers(t *testing.T) {
	wiretest.Golden(t, answer(t, 0x12, 0), 36, scsi.InquiryData{
		TPGS: scsi.TPGSImplicit | scsi.TPGSExplicit, Vendor: "LIO-ORG", Product: "FILEIO", Revision: "4.0",
	})
	wiretest.Golden(t, answer(t, 0xa0), 8, scsi.LUNList{LUNs: []scsi.LUN{{0, 1}, {}}, Total: 2}) // in no order
	wiretest.Golden(t, answer(t, 0x9e, 0x10), 16, scsi.Capacity{LastLBA: 1<<21 - 1, BlockSize: 512, Thin: true})
	wiretest.Golden(t, answer(t, 0x1a, 0, 8), 4, scsi.Mode{FUA: true})
	wiretest.Golden(t, page(t, scsi.PageBlockLimits), 8, scsi.BlockLimits{
		OptimalGranularity: 1, MaxTransfer: 16384, OptimalTransfer: 16384, MaxWriteSame: 4096,
		MaxUnmap: 8192, MaxUnmapExtents: 1, UnmapGranularity: 1,
	})
	wiretest.Golden(t, page(t, scsi.PageProvisioning), 4, scsi.Provisioning{Unmap: true})
	wwid, err := scsi.ParseWWID(page(t, scsi.PageIdentification))
	check.NoError(t, err)
	check.Equal(t, wwid, "naa.60014055b1ab00000000000000000000")
}

func TestCDBs(t *testing.T) {
	for want, got := range map[scsi.CDB]scsi.CDB{
		{0x28, 0, 1, 2, 3, 4, 0, 5, 6}:                  scsi.Read(scsi.Extent{LBA: 0x01020304, Blocks: 0x0506}),
		{0x2a, 8, 0xff, 0xff, 0xff, 0xff, 0, 0, 1}:      scsi.Write(scsi.Extent{LBA: 1<<32 - 1, Blocks: 1}, true),
		{0x8a, 0, 6: 0xff, 0xff, 0xff, 0xff, 13: 2}:     scsi.Write(scsi.Extent{LBA: 1<<32 - 1, Blocks: 2}, false),
		{0x88, 0, 11: 1}:                                scsi.Read(scsi.Extent{Blocks: 1 << 16}),
		{0x88, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 0x9}: scsi.Read(scsi.Extent{LBA: 0x0102030405060708, Blocks: 9}),
	} {
		check.Equal(t, got, want)
	}
	list := scsi.UnmapList{Extents: []scsi.Extent{{LBA: 7, Blocks: 9}}}
	wiretest.Exact(t, []byte{0, 22, 0, 16, 15: 7, 19: 9, 23: 0}, 24, list)
	wiretest.Exact(t, []byte{0, 0, 0, 7, 0, 0, 16, 0}, 8, scsi.Capacity10{LastLBA: 7, BlockSize: 4096})
}

func TestLUNNumbers(t *testing.T) {
	for number, addr := range map[uint64]scsi.LUN{
		1: {0, 1}, 256: {1, 0}, 0x4100: {0x41, 0}, 0x0708050603040102: {1, 2, 3, 4, 5, 6, 7, 8},
	} {
		check.Equal(t, addr.Number(), number)
		check.Equal(t, scsi.NewLUN(number), addr)
	}
}

func TestSense(t *testing.T) {
	wiretest.Golden(t, []byte{0xf0, 0, 0x26, 7: 10, 12: 0x29, 0x01}, 4, scsi.Sense{Key: scsi.UnitAttention, Code: 0x2901})
	deferred := scsi.Sense{Key: scsi.MediumError, Code: scsi.WriteError, Deferred: true}
	wiretest.Golden(t, []byte{0x73, 3, 0x0c, 0}, 4, deferred)
	check.ErrorIs(t, new(scsi.Sense).Parse(make([]byte, 18)), wire.ErrMalformed)
}

func TestControlPage(t *testing.T) {
	withDescriptor := []byte{23, 0, 0, 8, 12: 0x8a, 10, 0x20, 0x10, 0, 0x40, 22: 0x02, 0x4b}
	wiretest.Golden(t, withDescriptor[:22], 20, scsi.Control{TaskSet: scsi.TaskSetPerNexus, AbortedStatus: true})
	var control scsi.Control
	check.NoError(t, control.Parse(withDescriptor))
	check.Equal(t, control.SelfTestTime, scsi.SCSTSelfTestTime)
	check.ErrorIs(t, control.Parse(new(scsi.Mode).Append(nil)), wire.ErrMalformed)
}

func TestLinuxsVersionDescriptors(t *testing.T) {
	var versions scsi.Versions
	check.NoError(t, versions.Parse(answer(t, 0x12, 0)))
	check.Equal(t, versions, scsi.Versions{0x00a0, 0x0940, 0x0460, 0x04c0})
}

func TestPortGroups(t *testing.T) {
	check.Equal(t, scsi.ReportPortGroups(0x01020304), scsi.CDB{0xa3, 0x0a, 6: 1, 2, 3, 4})
	data := []byte{
		0, 0, 0, 28,
		0x82, 0xcf, 1, 2, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 4, 5,
		0x0f, 0xcf, 0, 6, 0, 0, 0, 1, 0, 0, 0, 7,
	}
	wiretest.Exact(t, data, len(data), scsi.PortGroups{Groups: []scsi.PortGroup{
		{ID: 0x0102, State: scsi.AccessStandby, Preferred: true, Ports: []uint16{3, 0x0405}},
		{ID: 6, State: scsi.AccessTransitioning, Ports: []uint16{7}},
	}})
	check.Equal(t, scsi.PortGroupsLen(data[:4]), 32)
	data[27]++ // a port too many
	check.ErrorIs(t, new(scsi.PortGroups).Parse(data), wire.ErrTruncated)
	check.DeepEqual(t, scsi.AppendPortDesignators(nil, 3, 0x0102), []byte{1, 0x14, 0, 4, 7: 3, 1, 0x15, 0, 4, 14: 1, 2})
}

func TestSetPortGroups(t *testing.T) {
	check.Equal(t, scsi.SetPortGroups(12), scsi.CDB{0xa4, 0x0a, 9: 12})
	wiretest.Golden(t, []byte{4: 0, 0, 1, 2, 2, 0, 0, 3}, 4, scsi.AccessChanges{Changes: []scsi.AccessChange{
		{Group: 0x0102, State: scsi.AccessOptimized}, {Group: 3, State: scsi.AccessStandby},
	}})
}

func TestWriteSame(t *testing.T) {
	extent := scsi.Extent{LBA: 0x0102, Blocks: 0x0304}
	cdb := scsi.WriteSame(extent, true)
	check.Equal(t, cdb, scsi.CDB{0x93, 8, 8: 1, 2, 12: 3, 4})
	check.Equal(t, cdb.Extent(), extent)
	check.Equal(t, scsi.ReportOpcode(scsi.OpWriteSame16), scsi.CDB{0xa3, 0x0c, 1, 0x93, 9: 4})
	wiretest.Exact(t, []byte{0, 3, 0, 0}, 4, scsi.CommandSupport{Known: true, Supported: true})
	wiretest.Exact(t, []byte{0, 1, 0, 0}, 4, scsi.CommandSupport{Known: true})
	wiretest.Exact(t, []byte{0, 0x44, 2, 0}, 4, scsi.Provisioning{WriteSame: true, ReadsZeroes: true})
	wiretest.Golden(t, []byte{1, 3: 2, 11: 3, 27: 4, 0x80, 31: 5, 39: 6, 59: 0}, 8, scsi.BlockLimits{
		OptimalGranularity: 2, OptimalTransfer: 3, UnmapGranularity: 4, UnmapAlignment: 5, MaxWriteSame: 6,
	})
}

func TestReservations(t *testing.T) {
	check.Equal(t, scsi.ReserveIn(scsi.ActionReadReservation, 0x0102), scsi.CDB{0x5e, 1, 7: 1, 2})
	check.Equal(t, scsi.ReserveOut(scsi.ActionPreempt, scsi.ExclusiveAccess), scsi.CDB{0x5f, 4, 3, 8: 24})
	wiretest.Exact(t, []byte{7: 1, 15: 2, 20: 4, 23: 0}, 24, scsi.ReserveParameters{Key: 1, ActionKey: 2, Flags: 4})
	keys := scsi.RegisteredKeys{Generation: 9, Keys: []scsi.ReservationKey{1, 2 << 56}}
	wiretest.Exact(t, []byte{3: 9, 7: 16, 15: 1, 2, 23: 0}, 24, keys)
	wiretest.Exact(t, []byte{3: 9, 7: 0}, 8, scsi.Reservation{Generation: 9})
	held := scsi.Reservation{Generation: 9, Type: scsi.WriteExclusiveRegistrantsOnly, Key: 7}
	wiretest.Exact(t, []byte{3: 9, 7: 16, 15: 7, 21: 5, 23: 0}, 24, held)

	check.Equal(t, scsi.ReserveInLen([]byte{3: 9, 7: 16}), 24)
	wiretest.Exact(t, []byte{0, 8, 4, 0x81, 0xea, 1, 0, 0}, 8, scsi.ReserveCapabilities{AllPorts: true, Persists: true})

	const srpProtocol = 4
	full := []byte{3: 9, 7: 48, 15: 7, 20: 3, 26: 1, 2, 31: 24, srpProtocol, 40: 0xaa, 55: 0xbb}
	wiretest.Exact(t, full, len(full), scsi.FullStatus{Generation: 9, Registrants: []scsi.Registrant{
		{Key: 7, Holder: true, AllPorts: true, Port: 0x0102, Initiator: [16]byte{0xaa, 15: 0xbb}},
	}})
	full[31]++ // a transport ID that runs past the end
	check.ErrorIs(t, new(scsi.FullStatus).Parse(full), wire.ErrTruncated)
}

func TestTargetPort(t *testing.T) {
	page := []byte{1, 0x05, 0, 4, 7: 9, 1, 0x94, 0, 4, 15: 3, 1, 0x95, 0, 4, 22: 1, 2} // the first is not the port's
	check.Equal(t, scsi.ParseTargetPort(page), scsi.TargetPort{Relative: 3, Grouped: true, Group: 0x0102})
	for n := range page {
		check.Equal(t, scsi.ParseTargetPort(page[:n]).Grouped, false)
	}
}

func FuzzData(f *testing.F) {
	for _, x := range wiretest.Exchanges(f) {
		f.Add(x.DataIn[:min(len(x.DataIn), 256)])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		wiretest.Stable[scsi.LUNList](t, b)
		wiretest.Stable[scsi.Sense](t, b)
		wiretest.Stable[scsi.VPD](t, b)
		wiretest.Stable[scsi.BlockLimits](t, b)
		wiretest.Stable[scsi.Provisioning](t, b)
		wiretest.Stable[scsi.Capacity](t, b)
		wiretest.Stable[scsi.Capacity10](t, b)
		wiretest.Stable[scsi.Mode](t, b)
		wiretest.Stable[scsi.UnmapList](t, b)
		wiretest.Stable[scsi.Control](t, b)
		wiretest.Stable[scsi.PortGroups](t, b)
		wiretest.Stable[scsi.AccessChanges](t, b)
		wiretest.Stable[scsi.CommandSupport](t, b)
		wiretest.Stable[scsi.ReserveCapabilities](t, b)
		wiretest.Stable[scsi.ReserveParameters](t, b)
		wiretest.Stable[scsi.RegisteredKeys](t, b)
		wiretest.Stable[scsi.Reservation](t, b)
		wiretest.Stable[scsi.FullStatus](t, b)
		_ = scsi.ParseTargetPort(b)
		_ = new(scsi.Versions).Parse(b)
		var inquiry scsi.InquiryData
		_ = inquiry.Parse(b)
		wwid, _ := scsi.ParseWWID(b)
		text := inquiry.Vendor + inquiry.Product + inquiry.Revision + wwid
		check.Equal(t, wire.Printable(text), text)
	})
}
