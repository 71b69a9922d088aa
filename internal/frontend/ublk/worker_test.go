package ublk

import (
	"bytes"
	"fmt"
	"math"
	"math/bits"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/aio"
	initiator "github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// call is what a disk was asked.
type call struct {
	name           string
	offset, length int64
}

// recorder is a disk that keeps its last call, and the data of its last write.
type recorder struct {
	last   call
	data   [1024]byte
	err    error
	limits initiator.Limits
}

func (r *recorder) note(name string, offset, length int64) error {
	r.last = call{name, offset, length}
	return r.err
}

func (r *recorder) ReadAt(p []byte, offset int64) (int, error) {
	return copy(p, r.data[:]), r.note("read", offset, int64(len(p)))
}

func (r *recorder) WriteAt(p []byte, offset int64) (int, error) {
	return copy(r.data[:], p), r.note("write", offset, int64(len(p)))
}

func (r *recorder) WriteAtFUA(p []byte, offset int64) (int, error) {
	return copy(r.data[:], p), r.note("FUA", offset, int64(len(p)))
}
func (r *recorder) Start(*aio.Request) bool            { return false }
func (r *recorder) Sync() error                        { return r.note("sync", 0, 0) }
func (r *recorder) Discard(offset, length int64) error { return r.note("discard", offset, length) }

func (r *recorder) Limits() initiator.Limits { return r.limits }

func (r *recorder) WriteZeroes(offset, length int64, unmap bool) error {
	return r.note(fmt.Sprint("zeroes ", unmap), offset, length)
}

// newWorker has a sparse file stand in for the node. The request with tag 1 carries data.
func newWorker(t *testing.T, data []byte) (*worker, *recorder, *os.File) {
	t.Helper()
	if bits.UintSize < 64 {
		t.Skip("ublk needs 64 bits")
	}
	file, err := os.Create(filepath.Join(t.TempDir(), "node"))
	check.NoError(t, err)
	_, err = file.WriteAt(data, 0x8200_0000)
	check.NoError(t, err)
	disk := new(recorder)
	w := &worker{Config: Config{Disk: disk, Pool: bufpool.NewBounded(1024)}, node: new(node)}
	check.NoError(t, w.node.open(file.Name()))
	t.Cleanup(func() {
		_ = w.node.close() // a test may have closed it
		_ = file.Close()
	})
	return w, disk, file
}

func request(flags uint32) ioDesc { return ioDesc{opFlags: flags, sectors: 2, startSector: 3} }

func TestSizesAreTheKernels(t *testing.T) {
	check.Equal(t, unsafe.Sizeof(ctrlCmd{}), 32)
	check.Equal(t, unsafe.Sizeof(devInfo{}), 64)
	check.Equal(t, unsafe.Sizeof(ioCmd{}), 16)
	check.Equal(t, unsafe.Sizeof(ioDesc{}), 24)
	check.Equal(t, unsafe.Offsetof(params{}.maxDiscardSegments), 56)
	check.Equal(t, unsafe.Offsetof(params{}.ioOptShift), 14)
	check.Equal(t, unsafe.Offsetof(params{}.maxZeroesSectors), 52)
	check.Equal(t, queueID(3).dataOffset(2), 0x0600_8400_0000)
}

func TestLimitsReachTheKernel(t *testing.T) {
	for limits, want := range map[initiator.Limits][4]int{
		{}: {9, 9, 0, 0},
		{PhysicalBlockSize: 4096, MinimalTransfer: 1 << 16, OptimalTransfer: 1 << 20}: {12, 16, 20, 0},
		{PhysicalBlockSize: 4096, MinimalTransfer: 3 << 16, OptimalTransfer: 3 << 20}: {12, 12, 0, 0},
		{PhysicalBlockSize: 4096, OptimalTransfer: 512, WriteZeroes: true}:            {12, 12, 0, 1 << 21},
	} {
		p := (&Config{Disk: &recorder{limits: limits}, BlockSize: 512}).params()
		check.Equal(t, [4]int{int(p.physicalShift), int(p.ioMinShift), int(p.ioOptShift), int(p.maxZeroesSectors)}, want)
		check.Equal(t, p.types&paramDiscard != 0 && p.discardGranularity > 0, limits.WriteZeroes)
		check.Equal(t, p.maxDiscardSectors, 0)
	}
}

func TestEveryChannelGetsRequests(t *testing.T) {
	const channels = 4
	for _, tc := range []struct {
		have                      features
		processors, queues, depth int
	}{{featureUpdateSize, 8, 4, 64}, {featureUpdateSize, 2, 2, 128}, {needed, 8, 1, 256}} {
		cfg := Config{Depth: 64, Channels: channels}
		var info devInfo
		info.queues, info.depth = cfg.queues(tc.have, tc.processors)
		check.Equal(t, [2]int{int(info.queues), int(info.depth)}, [2]int{tc.queues, tc.depth})
		var load [channels]int
		for _, q := range newServer(cfg, info).queues {
			for t := range tag(info.depth) {
				load[q.channelOf(t)%channels]++
			}
		}
		check.Equal(t, load, [channels]int{64, 64, 64, 64})
	}
}

func TestAnswers(t *testing.T) {
	const read, write, flush, discard, writeZeroes, fua = 0, 1, 2, 3, 5, 1 << 13
	errFull := fmt.Errorf("thin: %w", unix.ENOSPC)
	failWith := func(err error) func(*worker, *recorder) {
		return func(_ *worker, r *recorder) { r.err = err }
	}
	for name, tc := range map[string]struct {
		flags   uint32
		prepare func(*worker, *recorder)
		result  int32
		want    call
	}{
		"read":              {read, nil, 1024, call{"read", 1536, 1024}},
		"write":             {write, nil, 1024, call{"write", 1536, 1024}},
		"FUA":               {write | fua, nil, 1024, call{"FUA", 1536, 1024}},
		"flush":             {flush, nil, 0, call{name: "sync"}},
		"discard":           {discard, nil, 0, call{"discard", 1536, 1024}},
		"unknown":           {writeZeroes + 1, nil, resultEIO, call{}},
		"zeroes":            {writeZeroes, nil, 0, call{"zeroes true", 1536, 1024}},
		"mapped zeroes":     {writeZeroes | 1<<15, nil, 0, call{"zeroes false", 1536, 1024}},
		"FUA zeroes":        {writeZeroes | fua, nil, 0, call{name: "sync"}},
		"read-only zeroes":  {writeZeroes, func(w *worker, _ *recorder) { w.ReadOnly = true }, resultEIO, call{}},
		"failed read":       {read, failWith(os.ErrClosed), resultEIO, call{"read", 1536, 1024}},
		"full disk":         {write, failWith(errFull), -int32(unix.ENOSPC), call{"write", 1536, 1024}},
		"read-only write":   {write, func(w *worker, _ *recorder) { w.ReadOnly = true }, resultEIO, call{}},
		"read-only discard": {discard, func(w *worker, _ *recorder) { w.ReadOnly = true }, resultEIO, call{}},
		"tag taken back":    {write, func(w *worker, _ *recorder) { w.failing.Store(true) }, resultEIO, call{}},
		"node closed":       {write, func(w *worker, _ *recorder) { _ = w.node.close() }, resultEIO, call{}},
	} {
		t.Run(name, func(t *testing.T) {
			w, disk, _ := newWorker(t, make([]byte, 1024))
			if tc.prepare != nil {
				tc.prepare(w, disk)
			}
			check.Equal(t, w.answer(t.Context(), 1, request(tc.flags)), tc.result)
			check.Equal(t, disk.last, tc.want)
		})
	}
}

func TestAShortCopyIsNotWritten(t *testing.T) {
	w, disk, _ := newWorker(t, make([]byte, 512))
	check.Equal(t, w.answer(t.Context(), 1, request(uint32(opWrite))), resultEIO)
	check.Equal(t, disk.last, call{})
}

func TestDataMovesWithoutAllocation(t *testing.T) {
	data := bytes.Repeat([]byte("srp!"), 256)
	w, _, file := newWorker(t, data)
	check.Equal(t, testing.AllocsPerRun(100, func() {
		w.answer(t.Context(), 1, request(uint32(opWrite)))
		w.answer(t.Context(), 2, request(uint32(opRead)))
	}), 0)
	got := make([]byte, len(data))
	_, err := file.ReadAt(got, 0x8400_0000)
	check.NoError(t, err)
	check.DeepEqual(t, got, data)
}

func TestAFailedFlushIsLoggedWithoutAnOffset(t *testing.T) {
	w, disk, _ := newWorker(t, nil)
	var log bytes.Buffer
	w.Log, disk.err = zerolog.New(&log), unix.EIO
	w.answer(t.Context(), 1, ioDesc{opFlags: uint32(opFlush), startSector: math.MaxUint64}) // as the kernel sends it
	check.That(t, strings.Contains(log.String(), "flush") && !strings.Contains(log.String(), "offset"), "got %s", &log)
}
