//go:build lab

package lab

import (
	"bytes"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// readers read a part of a disk again and again, and compare what they get.
type readers struct {
	t    *testing.T
	done []atomic.Int64
	// longest is the time of the slowest read.
	longest atomic.Int64
	stop    func()
}

func startReaders(t *testing.T, disk *srpinit.Disk) *readers {
	const count, size, offset = 8, 16 << 10, 8 << 20
	data := random(count * size)
	_, err := disk.WriteAt(data, offset)
	check.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var group errgroup.Group
	r := &readers{t: t, done: make([]atomic.Int64, count)}
	for i := range count {
		group.Go(func() error {
			for got := make([]byte, size); ctx.Err() == nil; r.done[i].Add(1) {
				start := time.Now()
				if _, err := disk.ReadAt(got, int64(offset+i*size)); err != nil {
					return err
				}
				r.note(time.Since(start))
				if !bytes.Equal(got, data[i*size:][:size]) {
					return fmt.Errorf("reader %d has got other data", i)
				}
			}
			return nil
		})
	}
	r.stop = func() {
		cancel()
		check.NoError(t, group.Wait())
	}
	t.Cleanup(r.stop)
	return r
}

func (r *readers) note(took time.Duration) {
	for was := r.longest.Load(); int64(took) > was; was = r.longest.Load() {
		r.longest.CompareAndSwap(was, int64(took))
	}
}

// awaitEach returns when each reader has ended a read that began after the call.
func (r *readers) awaitEach() {
	r.t.Helper()
	for i := range r.done {
		before := r.done[i].Load()
		awaitBriefly(r.t, "a read", func() bool { return r.done[i].Load() > before+1 })
	}
}

const readCommand = opcode + "4 @th,416,8 0x28 "

// awaitReadsOn waits until each of some nft matches has met several READ commands.
func awaitReadsOn(t *testing.T, matches ...string) {
	t.Helper()
	var rules []string
	for _, match := range matches {
		rules = append(rules, readCommand+match+" counter")
	}
	sent := filter(t, rules...)
	awaitBriefly(t, fmt.Sprint("reads for ", matches), func() bool { return slices.Min(sent()[len(rules):]) > 16 })
}

func TestReadsLeaveACutPathWithinTwoSeconds(t *testing.T) {
	r := startReaders(t, openDisk(t, openTarget, secondPort))
	for _, addr := range portIPs {
		awaitReadsOn(t, "ip daddr "+portIPs[0], "ip daddr "+portIPs[1])
		r.longest.Store(0)
		cutOff(t, addr)
		r.awaitEach()
		stall := time.Duration(r.longest.Load())
		t.Logf("the cut of %s has stalled a read for %v", addr, stall)
		check.That(t, stall > time.Second, "no read was on the path")
		check.That(t, stall < 2*time.Second, "that is too long")
	}
}

// targetChannels returns an nft match for each connection of the target that is not among others.
func targetChannels(t *testing.T, others []string) (matches []string) {
	t.Helper()
	for _, m := range regexp.MustCompile(`lqpn (\d+) .*type RC state RTS`).FindAllStringSubmatch(
		on(t, "target", "rdma res show qp link rxe0/1"), -1) {
		matches = append(matches, "@th,104,24 "+m[1])
	}
	return slices.DeleteFunc(matches, func(match string) bool { return slices.Contains(others, match) })
}

func TestChannelsShareTheWorkAndRecoverTogether(t *testing.T) {
	others := targetChannels(t, nil)
	disk := openDiskWith(t, []string{"channels=3"}, openTarget)
	r := startReaders(t, disk)
	first := targetChannels(t, others)
	check.Equal(t, len(first), 3)
	awaitReadsOn(t, first...)

	filter(t, "ip daddr "+portIPs[0]+" udp dport 4791 "+first[1]+" drop")
	startWrite(t, disk)()
	r.awaitEach()
	awaitBriefly(t, "three new channels, and no old one", func() bool {
		return len(targetChannels(t, slices.Concat(others, first))) == 3 && len(targetChannels(t, others)) == 3
	})
	awaitReadsOn(t, targetChannels(t, others)...)
}

func TestDoReturnsWhatTheTargetAnswers(t *testing.T) {
	disk := openDisk(t, openTarget, secondPort)
	do := func(cdb scsi.CDB, in, out []byte) srpinit.Result {
		t.Helper()
		result, err := disk.Do(t.Context(), srpinit.Command{CDB: cdb[:], In: in, Out: out})
		check.NoError(t, err)
		return result
	}
	inquiry := make([]byte, 200)
	check.DeepEqual(t, do(scsi.Inquiry(96), inquiry, nil), srpinit.Result{Residual: 104})
	check.Equal(t, strings.TrimSpace(string(inquiry[8:16])), "LIO-ORG")

	data := random(8192)
	check.DeepEqual(t, do(scsi.Write(scsi.Extent{LBA: 5, Blocks: 2}, true), nil, data), srpinit.Result{})
	wantStored(t, 1, 5*4096, data)

	beyond := scsi.Extent{LBA: scsi.LBA(disk.Size() / 4096), Blocks: 2}
	refusal := do(scsi.Read(beyond), data, nil)
	check.Equal(t, scsi.Status(refusal.Status), scsi.CheckCondition)
	check.Equal(t, refusal.Residual, len(data))
	// ILLEGAL REQUEST and LOGICAL BLOCK ADDRESS OUT OF RANGE, in the fixed format
	check.DeepEqual(t, []byte{refusal.Sense[2], refusal.Sense[12], refusal.Sense[13]}, []byte{5, 0x21, 0})
}

func TestDoRepeatsOnlyAnIdempotentCommand(t *testing.T) {
	for _, idempotent := range []bool{false, true} {
		t.Run(fmt.Sprint("idempotent=", idempotent), func(t *testing.T) {
			disk := openDiskWith(t, []string{"path_policy=failover"}, openTarget, secondPort)
			sent := filter(t, "ip daddr "+portIPs[0]+" "+syncCache+"counter drop",
				"ip daddr "+portIPs[1]+" "+syncCache+"counter")
			cdb := scsi.SyncCache()
			result, err := disk.Do(t.Context(), srpinit.Command{CDB: cdb[:10], Idempotent: idempotent})
			lost, repeated := sent()[2], sent()[3]
			check.That(t, lost > 0 && (repeated > 0) == idempotent, "it was sent %d and %d times", lost, repeated)
			if !idempotent {
				check.ErrorIs(t, err, srpinit.ErrUnknownOutcome)
				return
			}
			check.NoError(t, err)
			check.Equal(t, scsi.Status(result.Status), scsi.Good)
		})
	}
}
