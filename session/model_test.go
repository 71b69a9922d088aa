package session_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/testutil/volatile"
	"github.com/srpinit/srpinit/session"
)

// The ways in which a disk can differ from its model.
var (
	errMisplaced  = errors.New("the disk has bytes that belong elsewhere, or were never written")
	errStale      = errors.New("the disk has bytes that were overwritten")
	errNotDurable = errors.New("a flushed or FUA write would not survive a power loss")
)

const (
	stampSize = 8
	// shareSize is the range of one writer.
	shareSize = 16 << 10
)

// stamp is the content of every 8 bytes of a modelled disk. It says who wrote them, where, and in which write.
type stamp struct {
	writer  uint8
	offset  uint32 // 24 bits
	version uint32
}

func (s stamp) append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(b, uint64(s.writer)<<56|uint64(s.offset)<<32|uint64(s.version))
}

func parseStamp(b []byte) stamp {
	v := binary.BigEndian.Uint64(b)
	return stamp{writer: uint8(v >> 56), offset: uint32(v>>32) & (1<<24 - 1), version: uint32(v)}
}

// cell is the model of one stamp's place on the disk.
type cell struct {
	// latest is the version of the last write that succeeded, and durable that of the last one known to be durable.
	latest, durable uint32
	// failed is the version of a write that has failed, and so may or may not have landed. It is 0 if there is none.
	failed uint32
	// losses is the disk's count of power losses when the latest write began.
	losses int
}

// allows reports whether a READ may return that version, given the disk's count of power losses.
func (c *cell) allows(version uint32, losses int) bool {
	oldest := c.latest
	if losses != c.losses {
		oldest = c.durable
	}
	return oldest <= version && version <= c.latest || c.failed != 0 && version == c.failed
}

// writer owns one range of a disk, and so knows what that range must hold.
type writer struct {
	id      uint8
	base    int
	disk    *volatile.Disk
	random  *rand.Rand
	version uint32
	cells   [shareSize / stampSize]cell
	// writeThrough says that the session promises to make every write durable.
	writeThrough bool
}

// newWriters divides a disk among writers, and fills it with version 0.
func newWriters(disk *volatile.Disk, seed uint64) []*writer {
	var writers []*writer
	for base := 0; base < arraySize; base += shareSize {
		id := uint8(len(writers) + 1) // so that zeroes are no stamp
		w := &writer{id: id, base: base, disk: disk, random: rand.New(rand.NewPCG(seed, uint64(id)))}
		disk.Store(w.stamps(0, shareSize), int64(base))
		writers = append(writers, w)
	}
	disk.FlushAll()
	return writers
}

// stamps returns the current version of n bytes. Here and below, an offset counts from the start of the writer's range.
func (w *writer) stamps(offset, n int) []byte {
	data := make([]byte, 0, n)
	for at := offset; at < offset+n; at += stampSize {
		data = stamp{writer: w.id, offset: uint32(w.base + at), version: w.version}.append(data)
	}
	return data
}

// step does one random read, write or flush, and compares its result with the model.
func (w *writer) step(lun *session.LUN) error {
	offset := blockSize * w.random.IntN(2)
	n := []int{512, 512, 1024, 104, 1200, 12 << 10}[w.random.IntN(6)]
	if n%blockSize != 0 {
		offset += stampSize * w.random.IntN(blockSize/stampSize)
	}
	start := w.random.IntN(2) == 0
	switch w.random.IntN(8) {
	case 0, 1:
		return w.read(lun, offset, n, start)
	case 2:
		return w.sync(lun)
	case 3:
		return w.write(offset, n, true, func(data []byte, at int64) error {
			_, err := lun.WriteAtFUA(data, at)
			return err
		})
	}
	return w.write(offset, n, w.writeThrough, func(data []byte, at int64) error {
		_, err := transfer(lun, aio.Request{Data: data, Offset: at, Write: true}, start)
		return err
	})
}

func (w *writer) read(lun *session.LUN, offset, n int, start bool) error {
	data := make([]byte, n)
	if _, err := transfer(lun, aio.Request{Data: data, Offset: int64(w.base + offset)}, start); err != nil {
		return err
	}
	return w.verify(data, offset)
}

// write gives a new version of n bytes to send. With durable set, a success promises that they are on the medium.
func (w *writer) write(offset, n int, durable bool, send func(data []byte, at int64) error) error {
	w.version++
	losses := w.disk.PowerLosses()
	err := send(w.stamps(offset, n), int64(w.base+offset))
	// Where a flush stands in for FUA, the write has succeeded even if the flush reports an earlier loss.
	cachedOnly := w.reportsPowerLoss(err)
	for i := offset / stampSize; i < (offset+n)/stampSize; i++ {
		if err == nil || cachedOnly {
			w.cells[i].latest, w.cells[i].losses = w.version, losses
		} else {
			w.cells[i].failed = w.version
		}
	}
	switch {
	case cachedOnly:
		return nil
	case err == nil && durable:
		return w.verifyDurable(offset, n)
	}
	return err
}

func (w *writer) sync(lun *session.LUN) error {
	err := lun.Sync()
	switch {
	case w.reportsPowerLoss(err):
		return nil
	case err != nil:
		return err
	}
	return w.verifyDurable(0, shareSize)
}

// reportsPowerLoss reports whether err is the failure that a flush may have after a power loss.
func (w *writer) reportsPowerLoss(err error) bool {
	return err != nil && w.disk.PowerLosses() > 0 && strings.Contains(err.Error(), "lost an earlier write")
}

// verify checks data that was read from the disk or its cache.
func (w *writer) verify(data []byte, offset int) error {
	losses := w.disk.PowerLosses()
	return w.eachStamp(data, offset, func(c *cell, version uint32) error {
		if !c.allows(version, losses) {
			return errStale
		}
		return nil
	})
}

// verifyAll checks the writer's whole range, without going through the session.
func (w *writer) verifyAll() error { return w.verify(w.disk.Cached(w.base, shareSize), 0) }

// verifyDurable checks that the medium has the latest version of n bytes, which no power loss may then undo.
func (w *writer) verifyDurable(offset, n int) error {
	// If the cache is wrong too, that error names the cause better.
	if err := w.verify(w.disk.Cached(w.base+offset, n), offset); err != nil {
		return err
	}
	return w.eachStamp(w.disk.Durable(w.base+offset, n), offset, func(c *cell, version uint32) error {
		if version != c.latest {
			return errNotDurable
		}
		c.durable = version
		return nil
	})
}

// eachStamp checks that every stamp in data is in its place, and passes its version to f.
func (w *writer) eachStamp(data []byte, offset int, f func(c *cell, version uint32) error) error {
	for i := 0; i < len(data); i += stampSize {
		got := parseStamp(data[i:])
		c, at := &w.cells[(offset+i)/stampSize], w.base+offset+i
		err := errMisplaced
		if got.writer == w.id && int(got.offset) == at {
			err = f(c, got.version)
		}
		if err != nil {
			return fmt.Errorf("%w: offset %d of writer %d has %+v, and the model has %+v", err, at, w.id, got, *c)
		}
	}
	return nil
}
