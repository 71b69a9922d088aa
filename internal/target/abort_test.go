package target_test

import (
	"bytes"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

const (
	heldFor = 10 * time.Second
	heldTag = 77
)

// serveSlowly holds the write that has heldTag.
func serveSlowly(t *testing.T, b *testbed.Bed, emulate target.Emulation) (stored func() []byte) {
	disk, stored := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512})
	b.Serve(target.Config{Emulate: emulate, Delay: func(cmd *srp.Cmd) time.Duration {
		if cmd.Tag == heldTag {
			return heldFor
		}
		return 0
	}}, disk)
	return stored
}

// startWrite sends a write of one block, and returns its data.
func (ch channel) startWrite(t *testing.T, tag srp.Tag, lba scsi.LBA, ordered bool) []byte {
	t.Helper()
	data := testbed.Random(512)
	region, err := ch.Register(data, connection.RemoteRead)
	check.NoError(t, err)
	cmd := srp.Cmd{
		Tag: tag, CDB: scsi.Write(scsi.Extent{LBA: lba, Blocks: 1}, false), Out: true, Ordered: ordered,
		Format: srp.FormatDirect, Buffers: []ib.RETH{ib.RETH(region)},
	}
	check.NoError(t, ch.Send(cmd.Append(nil), nil))
	testbed.Settle()
	return data
}

// attention returns the sense code that TEST UNIT READY meets, or 0.
func (ch channel) attention(t *testing.T) scsi.SenseCode {
	t.Helper()
	return senseOf(t, ch.run(t, 0, testUnitReady, false)).Code
}

func TestWhatWaitsForTheWriteOfAClosedChannel(t *testing.T) {
	ordered := (&srp.Cmd{Ordered: true}).Append(nil)
	logSelect := (&srp.Cmd{CDB: scsi.LogSelect()}).Append(nil)
	reset := (&srp.TskMgmt{Function: srp.LUNReset}).Append(nil)
	for name, tc := range map[string]struct {
		emulate target.Emulation
		iu      []byte
		waits   bool
	}{
		"ORDERED":           {target.Native, ordered, true},
		"ORDERED, TST 1":    {target.SeparateTaskSets, ordered, false},
		"ORDERED, SCST":     {target.SCST, ordered, false},
		"LOG SELECT, TST 1": {target.SeparateTaskSets, logSelect, false},
		"LOG SELECT, SCST":  {target.SCST, logSelect, true},
		"LUN RESET, TST 1":  {target.SeparateTaskSets, reset, true},
	} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			stored := serveSlowly(t, b, tc.emulate)
			login := func() channel {
				ch := dial(t, b)
				check.Equal(t, ch.attention(t) == scsi.PowerOnReset, tc.emulate == target.SCST)
				return ch
			}
			data := login().startWrite(t, heldTag, 0, false)
			ch := login()
			check.NoError(t, ch.Send(tc.iu, nil))
			<-ch.responses
			check.That(t, bytes.HasPrefix(stored(), data) == tc.waits, "%s: it should have waited: %v", name, tc.waits)
			time.Sleep(heldFor)
			check.That(t, bytes.HasPrefix(stored(), data), "%s: the write has not outlived its channel", name)
		})
	}
}

// The second write is ORDERED, and so has not begun when the request comes.
func TestTaskManagementAbortsWhatHasNotBegun(t *testing.T) {
	const waitingTag, requestTag = 1, 2
	for _, function := range []srp.Function{srp.AbortTask, srp.LUNReset} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			stored := serveSlowly(t, b, target.Native)
			ch := dial(t, b)
			want := stored()
			copy(want, ch.startWrite(t, heldTag, 0, false))
			ch.startWrite(t, waitingTag, 1, true)
			request := srp.TskMgmt{Tag: requestTag, Function: function, Task: waitingTag}
			check.NoError(t, ch.Send(request.Append(nil), nil))

			check.Equal(t, (<-ch.responses).Tag, heldTag)
			check.DeepEqual(t, <-ch.responses, srp.Rsp{Tag: requestTag, Credits: 2, HasCode: true})
			check.Equal(t, ch.attention(t) == scsi.PowerOnReset, function == srp.LUNReset)
			check.That(t, bytes.Equal(stored(), want), "%v has not stopped the write", function)
		})
	}
}

func TestAResetTellsOtherInitiators(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		stored := serveSlowly(t, b, target.SeparateTaskSets)
		other := dial(t, b)
		want := stored()
		copy(want, other.startWrite(t, heldTag, 0, false))
		other.startWrite(t, 1, 1, true)
		stranger := testbed.Identity
		stranger.GUID++
		ch := dialAs(t, b, stranger)
		check.NoError(t, ch.Send((&srp.TskMgmt{Function: srp.LUNReset}).Append(nil), nil))
		check.Equal(t, (<-ch.responses).Code, srp.ResponseOK)

		check.Equal(t, (<-other.responses).Status, scsi.Good)
		check.Equal(t, (<-other.responses).Status, scsi.TaskAborted)
		check.Equal(t, other.attention(t), scsi.PowerOnReset)
		check.That(t, bytes.Equal(stored(), want), "the reset has not stopped the write")
	})
}

func TestTaskManagementThatHitsNothing(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		serveSlowly(t, b, target.Native)
		ch := dial(t, b)
		for request, want := range map[srp.TskMgmt]srp.ResponseCode{
			{Function: srp.AbortTask, Task: 5}:            srp.ResponseOK,
			{Function: srp.LUNReset, LUN: scsi.NewLUN(9)}: srp.ResponseFailed,
			{Function: 0x40}:                              srp.ResponseUnsupported,
		} {
			check.NoError(t, ch.Send(request.Append(nil), nil))
			check.DeepEqual(t, <-ch.responses, srp.Rsp{Credits: 1, HasCode: true, Code: want})
		}
	})
}
