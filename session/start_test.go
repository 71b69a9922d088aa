package session_test

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/session"
)

// way is how far a request got without a blocking call.
type way string

const (
	refused    way = "refused"
	handedBack way = "handed back"
	direct     way = "direct"
)

// transfer reads or writes as a frontend does or, unless start is set, with a blocking call.
func transfer(lun *session.LUN, r aio.Request, start bool) (w way, err error) {
	ended := make(chan func() error, 1)
	r.Done = func(rest func() error) { ended <- rest }
	if start {
		started := lun.Start(&r)
		if started {
			rest := <-ended
			if rest != nil {
				return handedBack, rest()
			}
			return direct, nil
		}
	}
	if r.Write {
		_, err = lun.WriteAt(r.Data, r.Offset)
	} else {
		_, err = lun.ReadAt(r.Data, r.Offset)
	}
	return refused, err
}

// Each case ends with a power-on and a flush, which shows whether a write counts as cached.
func TestStartEndsAsABlockingCallDoes(t *testing.T) {
	failing := func(key scsi.SenseKey, code scsi.SenseCode) fault {
		return func(c *command) bool { return c.fail(key, code) }
	}
	answering := func(rsp srp.Rsp) fault { return func(c *command) bool { return c.respond(rsp) } }
	sense := scsi.Sense{Key: scsi.MediumError, Deferred: true}
	deferred := answering(srp.Rsp{Status: scsi.CheckCondition, Sense: sense.Append(nil)})
	through := session.Config{WriteThrough: true}
	withoutFUA := setup{session: through, disk: target.DiskOptions{NoFUA: true}}
	for name, tc := range map[string]struct {
		setup        setup
		fault        fault
		offset, size int
		read, write  way
	}{
		"small":         {size: 512, read: direct, write: direct},
		"large":         {size: 1 << 20, read: direct, write: direct},
		"two commands":  {size: 1<<20 + 512, read: refused, write: refused},
		"unaligned":     {offset: 1, size: 512, read: refused, write: refused},
		"past the end":  {offset: diskSize - 512, size: 1024, read: refused, write: refused},
		"read-only":     {setup: setup{disk: target.DiskOptions{ReadOnly: true}}, size: 512, read: direct, write: refused},
		"write-through": {setup: setup{session: through}, size: 512, read: direct, write: direct},
		"without FUA":   {setup: withoutFUA, size: 512, read: direct, write: refused},
		"medium error":  {fault: failing(scsi.MediumError, scsi.ReadError), size: 512, read: handedBack, write: handedBack},
		"attention":     {fault: failing(scsi.UnitAttention, scsi.PowerOn), size: 512, read: handedBack, write: handedBack},
		"busy":          {fault: answering(srp.Rsp{Status: scsi.Busy}), size: 512, read: handedBack, write: handedBack},
		"deferred":      {fault: deferred, size: 512, read: handedBack, write: handedBack},
		"nothing moved": {fault: answering(srp.Rsp{}), size: 64 << 10, read: handedBack, write: handedBack},
		"overrun":       {fault: answering(srp.Rsp{In: -1, Out: -1}), size: 512, read: handedBack, write: handedBack},
		"silence":       {fault: hold, size: 512, read: handedBack, write: handedBack},
	} {
		for write, want := range map[bool]way{false: tc.read, true: tc.write} {
			t.Run(fmt.Sprint(name, ", write ", write), func(t *testing.T) {
				var results [2]string
				for i, start := range []bool{false, true} {
					run(t, tc.setup, func(t *testing.T, r *rig) {
						if tc.size > 4096 {
							r.openWindow(t)
						}
						if tc.fault != nil {
							r.setFault(first(1, tc.fault))
						}
						data := testbed.Random(tc.size)
						got, err := transfer(r.lun, aio.Request{Data: data, Offset: int64(tc.offset), Write: write}, start)
						check.That(t, !start || got == want, "it was %s", got)
						check.That(t, err != nil || bytes.HasPrefix(r.stored()[tc.offset:], data), "the data differs")
						sent := opcodes(r.received())
						r.setFault(first(1, failing(scsi.UnitAttention, scsi.PowerOn)))
						stats := r.Stats()
						readErr := r.read(512)
						syncErr := r.lun.Sync()
						writeErr := r.write(1)
						results[i] = fmt.Sprintf("%v; %v; %v; %v; %v; %v", err, sent, stats, readErr, syncErr, writeErr)
					})
				}
				check.Equal(t, results[1], results[0])
			})
		}
	}
}

func TestStartKeepsToTheDepth(t *testing.T) {
	run(t, setup{session: session.Config{QueueDepth: 1}}, func(t *testing.T, r *rig) {
		r.setFault(first(1, hold))
		errs := r.startReads(1)
		held := r.received()
		check.That(t, !r.lun.Start(&aio.Request{Data: make([]byte, 512), Write: true}), "it started")
		held[0].execute()
		check.NoError(t, <-errs)
		check.NoError(t, r.write(1)) // which needs the lock that the refused write took
	})
}
