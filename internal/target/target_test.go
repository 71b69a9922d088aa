package target_test

import (
	"bytes"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
	"github.com/srpinit/srpinit/login"
)

const diskSize = 8 << 10

// channel is a login whose IUs the test writes itself.
type channel struct {
	*login.Conn
	responses chan srp.Rsp
}

func dial(t *testing.T, b *testbed.Bed) channel {
	t.Helper()
	return dialAs(t, b, testbed.Identity)
}

func dialAs(t *testing.T, b *testbed.Bed, id login.Identity) channel {
	t.Helper()
	return dialEntry(t, b, id, testbed.Entry)
}

func dialEntry(t *testing.T, b *testbed.Bed, id login.Identity, entry login.Target) channel {
	t.Helper()
	return dialWith(t, b, id, entry, login.Config{})
}

// dialFurther keeps the other channels.
func dialFurther(t *testing.T, b *testbed.Bed, entry login.Target) channel {
	t.Helper()
	return dialWith(t, b, testbed.Identity, entry, login.Config{Multichannel: true})
}

func dialWith(t *testing.T, b *testbed.Bed, id login.Identity, entry login.Target, cfg login.Config) channel {
	t.Helper()
	conn, err := login.Dial(t.Context(), b.Initiator.CM(), id, entry, cfg)
	check.NoError(t, err)
	ch := channel{conn, make(chan srp.Rsp, 256)}
	conn.Receive(func(iu []byte) {
		var rsp srp.Rsp
		if err := rsp.Parse(bytes.Clone(iu)); err == nil {
			ch.responses <- rsp
		}
	})
	return ch
}

// run sends a command with one descriptor for each buffer.
func (ch channel) run(t *testing.T, lun uint64, cdb scsi.CDB, out bool, buffers ...[]byte) srp.Rsp {
	t.Helper()
	cmd, access := srp.Cmd{LUN: scsi.NewLUN(lun), CDB: cdb, Out: out, Format: srp.FormatIndirect}, connection.RemoteWrite
	if out {
		access = connection.RemoteRead
	}
	for _, buf := range buffers {
		region, err := ch.Register(buf, access)
		check.NoError(t, err)
		cmd.Buffers = append(cmd.Buffers, ib.RETH(region))
	}
	check.NoError(t, ch.Send(cmd.Append(nil), nil))
	return <-ch.responses
}

func TestBadCommandsGetSenseAndChangeNothing(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		disk, stored := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512})
		readOnly, _ := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512, ReadOnly: true})
		b.Serve(target.Config{}, disk, readOnly)
		ch := dial(t, b)
		before := stored()
		write := func(lba scsi.LBA, blocks uint32) scsi.CDB {
			return scsi.Write(scsi.Extent{LBA: lba, Blocks: blocks}, false)
		}
		for _, tc := range []struct {
			lun  uint64
			cdb  scsi.CDB
			out  bool
			size int
			want scsi.SenseCode
		}{
			{0, write(15, 2), true, 1024, scsi.LBAOutOfRange},
			{0, write(1<<63, 1), true, 512, scsi.LBAOutOfRange},
			{0, write(0, 2), true, 512, scsi.InvalidField},
			{0, write(0, 1), false, 512, scsi.InvalidField},
			{0, scsi.Read(scsi.Extent{Blocks: 1}), false, 5 << 20, scsi.InvalidField},
			{0, scsi.Unmap(4), true, 4, scsi.InvalidParameter},
			{0, scsi.InquiryVPD(0xc0, 255), false, 255, scsi.InvalidField},
			{0, scsi.CDB{0x04}, false, 0, scsi.InvalidOpcode},
			{1, write(0, 1), true, 512, scsi.WriteProtected},
			{2, write(0, 1), true, 512, scsi.LUNNotSupported},
		} {
			var sense scsi.Sense
			check.NoError(t, sense.Parse(ch.run(t, tc.lun, tc.cdb, tc.out, make([]byte, tc.size)).Sense))
			check.Equal(t, sense.Code, tc.want)
		}
		check.That(t, bytes.Equal(stored(), before), "the disk changed")
	})
}

func TestScatterGatherAndResidual(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		disk, stored := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512})
		b.Serve(target.Config{}, disk)
		ch := dial(t, b)
		want, got := testbed.Random(diskSize), make([]byte, diskSize+100)
		all := scsi.Extent{Blocks: diskSize / 512}
		check.Equal(t, ch.run(t, 0, scsi.Write(all, true), true, want[:7], want[7:5000], want[5000:]).Status, scsi.Good)
		check.Equal(t, ch.run(t, 0, scsi.Read(all), false, got[:4097], got[4097:]).In, 100)
		check.That(t, bytes.Equal(stored(), want) && bytes.Equal(got[:diskSize], want), "the data differs")
	})
}

func TestAChannelHoldsOnlySoMuch(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		const commands, buffered, queued = 2050, 2, 2046
		var read atomic.Int32
		var waiting [][]byte
		disk, _ := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512})
		b.Serve(target.Config{
			Amend: func(_ *srp.Cmd, rsp *srp.Rsp) {
				if rsp.Status == scsi.Good {
					read.Add(1)
				}
			},
			Intercept: func(ch *target.Channel, iu []byte) bool { // all at once, before any data is acknowledged
				waiting = append(waiting, bytes.Clone(iu))
				if len(waiting) == commands {
					for _, iu := range waiting {
						ch.Execute(iu)
					}
					if read.Load() != buffered {
						t.Errorf("%d commands got a buffer", read.Load())
					}
				}
				return true
			},
		}, disk)
		ch := dial(t, b)
		region, err := ch.Register(make([]byte, 1<<20), connection.RemoteWrite)
		check.NoError(t, err)
		cmd := srp.Cmd{CDB: scsi.Read(scsi.Extent{Blocks: 1}), Format: srp.FormatDirect, Buffers: []ib.RETH{ib.RETH(region)}}
		for range commands {
			check.NoError(t, ch.Send(cmd.Append(nil), nil))
		}
		statuses := make(map[scsi.Status]int)
		for range commands {
			statuses[(<-ch.responses).Status]++
		}
		check.DeepEqual(t, statuses, map[scsi.Status]int{scsi.Good: buffered + queued, scsi.TaskSetFull: 2})
	})
}

func TestTwoAddressesOfOnePort(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		disk, _ := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512})
		served := b.Serve(target.Config{}, disk)
		served.Listen(b.Endpoint(testbed.PortIP(1), roce.Config{}))
		first := dial(t, b)
		dialFurther(t, b, testbed.PortEntry(1))
		testbed.Settle()
		check.Equal(t, served.Channels(), 2)
		dialEntry(t, b, testbed.Identity, testbed.PortEntry(1))
		testbed.Settle()
		check.Equal(t, served.Channels(), 1)
		check.That(t, first.Err() != nil, "the channel at the other address is open")
	})
}

// No IU keeps the target from serving the next login.
func FuzzIU(f *testing.F) {
	for _, x := range wiretest.Exchanges(f) {
		f.Add(x.Command)
	}
	f.Fuzz(func(t *testing.T, iu []byte) {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			disk, stored := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512})
			b.Serve(target.Config{}, disk)
			if err := dial(t, b).Send(iu, nil); err != nil {
				t.Skip("too long for a message")
			}
			time.Sleep(time.Second)
			check.Equal(t, dial(t, b).run(t, 0, scsi.CDB{}, false).Status, scsi.Good)
			check.Equal(t, len(stored()), diskSize)
		})
	})
}
