package target_test

import (
	"bytes"
	"testing"

	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

var (
	testUnitReady = scsi.CDB{}
	readBlock     = scsi.Read(scsi.Extent{Blocks: 1})
	writeBlock    = scsi.Write(scsi.Extent{Blocks: 1}, false)
)

// try runs a command with a buffer of zeroes.
func (ch channel) try(t *testing.T, lun uint64, cdb scsi.CDB) srp.Rsp {
	t.Helper()
	return ch.run(t, lun, cdb, cdb.Opcode() == scsi.OpWrite10 || cdb.Opcode() == scsi.OpUnmap, make([]byte, 512))
}

// senseOf returns the zero value if the response has no sense data.
func senseOf(t *testing.T, rsp srp.Rsp) (sense scsi.Sense) {
	t.Helper()
	if rsp.Status == scsi.CheckCondition {
		check.NoError(t, sense.Parse(rsp.Sense))
	}
	return sense
}

// fetch runs a command on LUN 0 that must succeed, and decodes its data.
func (ch channel) fetch(t *testing.T, cdb scsi.CDB, parse func([]byte) error) {
	t.Helper()
	data := make([]byte, cdb.AllocationLen())
	rsp := ch.run(t, 0, cdb, false, data)
	check.Equal(t, rsp.Status, scsi.Good)
	check.NoError(t, parse(data[:len(data)-int(rsp.In)]))
}

// serveTwoGroups serves two disks on the port groups 1 and 2, and logs in to each.
func serveTwoGroups(t *testing.T, b *testbed.Bed) (disk *target.Disk, first, second channel) {
	return emulateTwoGroups(t, b, target.Native, target.DiskOptions{BlockSize: 512})
}

func emulateTwoGroups(
	t *testing.T, b *testbed.Bed, emulate target.Emulation, options target.DiskOptions,
) (disk *target.Disk, first, second channel) {
	disk, _ = testbed.Disk(t, diskSize, options)
	other, _ := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512})
	b.ServePorts(target.Config{Emulate: emulate}, 2, disk, other)
	first, second = dial(t, b), dialEntry(t, b, testbed.Identity, testbed.PortEntry(1))
	testbed.Settle() // so that the target has seen both handshakes end
	for _, ch := range []channel{first, second} {
		check.Equal(t, ch.attention(t) == scsi.PowerOnReset, emulate == target.SCST)
	}
	return disk, first, second
}

func TestAnAccessStateAppliesToOnePortAndOneLUN(t *testing.T) {
	for state, code := range map[scsi.AccessState]scsi.SenseCode{
		scsi.AccessNonOptimized:  0,
		scsi.AccessStandby:       0x040b,
		scsi.AccessUnavailable:   0x040c,
		scsi.AccessOffline:       0x0412,
		scsi.AccessTransitioning: 0x040a,
	} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			disk, first, second := serveTwoGroups(t, b)
			disk.SetAccess(2, state)
			check.Equal(t, first.attention(t), 0x2a06)
			check.Equal(t, second.attention(t), 0x2a06)
			disk.SetAccess(2, state) // no change, and so no attention

			var refusal scsi.Sense
			if code != 0 {
				refusal = scsi.Sense{Key: scsi.NotReady, Code: code}
			}
			for _, cdb := range []scsi.CDB{testUnitReady, readBlock, writeBlock, scsi.SyncCache()} {
				check.Equal(t, senseOf(t, second.try(t, 0, cdb)), refusal)
				check.Equal(t, second.try(t, 1, cdb).Status, scsi.Good)
				check.Equal(t, first.try(t, 0, cdb).Status, scsi.Good)
			}
			for _, cdb := range []scsi.CDB{scsi.ModeSenseCaching(64), scsi.ReadCapacity16(), scsi.ReserveIn(0, 64)} {
				check.Equal(t, second.try(t, 0, cdb).Status == scsi.Good, code == 0 || state == scsi.AccessStandby)
			}
			for _, cdb := range []scsi.CDB{scsi.Inquiry(64), scsi.ReportLUNs(64)} {
				check.Equal(t, second.try(t, 0, cdb).Status, scsi.Good)
			}
			for _, ch := range []channel{first, second} {
				var report scsi.PortGroups
				ch.fetch(t, scsi.ReportPortGroups(64), report.Parse)
				check.DeepEqual(t, report.Groups, []scsi.PortGroup{
					{ID: 1, State: scsi.AccessOptimized, Ports: []uint16{1}},
					{ID: 2, State: state, Ports: []uint16{2}},
				})
			}
		})
	}
}

func TestAPortNamesItsGroup(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		disk, _, ch := serveTwoGroups(t, b)
		var inquiry scsi.InquiryData
		ch.fetch(t, scsi.Inquiry(scsi.InquiryLen), inquiry.Parse)
		check.Equal(t, inquiry.TPGS, scsi.TPGSImplicit)

		var page scsi.VPD
		ch.fetch(t, scsi.InquiryVPD(scsi.PageIdentification, 255), page.Parse)
		check.That(t, bytes.HasSuffix(page.Body, scsi.AppendPortDesignators(nil, 2, 2)), "got %x", page.Body)
		wwid, err := scsi.ParseWWID(page.Body)
		check.NoError(t, err)
		check.Equal(t, wwid, disk.WWID())
	})
}

func TestAPortWithoutAGroupHasNoALUA(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		serveSlowly(t, b, target.Native)
		ch := dial(t, b)
		var inquiry scsi.InquiryData
		ch.fetch(t, scsi.Inquiry(scsi.InquiryLen), inquiry.Parse)
		check.Equal(t, inquiry.TPGS, 0)
		check.Equal(t, senseOf(t, ch.try(t, 0, scsi.ReportPortGroups(64))).Code, scsi.InvalidOpcode)
	})
}

func TestRealTargetsTellOnlyTheGroupThatChanges(t *testing.T) {
	for _, emulate := range []target.Emulation{target.LIO, target.SCST} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			disk, first, second := emulateTwoGroups(t, b, emulate, target.DiskOptions{BlockSize: 512})
			disk.SetAccess(2, scsi.AccessTransitioning)
			check.Equal(t, second.attention(t) == scsi.AccessStateChanged, emulate == target.LIO)
			check.Equal(t, second.try(t, 0, scsi.ReadCapacity16()).Status == scsi.Good, emulate == target.SCST)
			disk.SetAccess(2, scsi.AccessOffline)
			check.Equal(t, first.attention(t), 0)
			check.Equal(t, second.attention(t), scsi.AccessStateChanged)
			check.Equal(t, second.attention(t) == scsi.ALUAOffline, emulate == target.LIO)
			for _, cdb := range []scsi.CDB{scsi.Inquiry(64), scsi.ReportLUNs(64), scsi.ReportPortGroups(64)} {
				check.Equal(t, second.try(t, 0, cdb).Status == scsi.Good, emulate == target.SCST)
			}
		})
	}
}

func TestLIOKeepsOneAttentionForANexus(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		disk, first, _ := emulateTwoGroups(t, b, target.LIO, target.DiskOptions{BlockSize: 512})
		check.NoError(t, first.Close())
		testbed.Settle()
		disk.SetAccess(1, scsi.AccessNonOptimized)
		again, further := dial(t, b), dialFurther(t, b, testbed.Entry)
		check.Equal(t, further.attention(t), scsi.AccessStateChanged)
		check.Equal(t, again.attention(t), 0)
	})
}

func (ch channel) setGroups(t *testing.T, changes ...scsi.AccessChange) scsi.SenseCode {
	t.Helper()
	list := (&scsi.AccessChanges{Changes: changes}).Append(nil)
	return senseOf(t, ch.run(t, 0, scsi.SetPortGroups(uint32(len(list))), true, list)).Code
}

func TestExplicitALUA(t *testing.T) {
	activate := scsi.AccessChange{Group: 2, State: scsi.AccessOptimized}
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		_, first, _ := serveTwoGroups(t, b)
		check.Equal(t, first.setGroups(t, activate), scsi.InvalidOpcode)
	})
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		options := target.DiskOptions{BlockSize: 512, TPGS: scsi.TPGSExplicit, ActivePassive: true}
		disk, first, second := emulateTwoGroups(t, b, target.LIO, options)
		disk.SetAccess(2, scsi.AccessStandby)
		disk.SetPreferred(1, true)
		check.Equal(t, second.attention(t), scsi.AccessStateChanged)
		check.Equal(t, second.setGroups(t, activate, scsi.AccessChange{Group: 3}), scsi.InvalidParameter)
		check.Equal(t, second.attention(t), scsi.ALUAStandby)

		check.Equal(t, second.setGroups(t, activate), 0)
		check.Equal(t, second.attention(t), 0)
		check.Equal(t, first.attention(t), scsi.AccessStateChanged)
		var report scsi.PortGroups
		first.fetch(t, scsi.ReportPortGroups(64), report.Parse)
		check.DeepEqual(t, report.Groups, []scsi.PortGroup{
			{ID: 1, State: scsi.AccessStandby, Preferred: true, Ports: []uint16{1}},
			{ID: 2, State: scsi.AccessOptimized, Ports: []uint16{2}},
		})
	})
}
