package simulation

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/internal/testutil/volatile"
)

// The ways in which the disk can differ from its model.
var (
	errMisplaced  = errors.New("bytes belong elsewhere, or were never written")
	errStale      = errors.New("bytes have come back after they were overwritten")
	errNotDurable = errors.New("a flushed or FUA write would not survive a power loss")
	errNotFenced  = errors.New("the host has written after its key was preempted")
)

// cellSize is the unit of the model. Each cell repeats a stamp: its offset, and the number of the write.
const cellSize = 64

// span is a range of whole cells, in bytes.
type span struct{ offset, length int }

var wholeDisk = span{0, volatile.Size}

func (s span) String() string { return fmt.Sprintf("%d+%d", s.offset, s.length) }

func (s span) cells() (first, end int) { return s.offset / cellSize, (s.offset + s.length) / cellSize }

// tick orders the calls of the host and their returns.
type tick uint32

const never tick = math.MaxUint32

// write is one call that changes the disk.
type write struct {
	span
	number uint32
	zeroes bool
	// end is when the call returned, with or without an error.
	start, end tick
	// losses is the disk's count of power losses at the start.
	losses int
}

// data returns what the write stores.
func (w *write) data() []byte {
	data := make([]byte, w.length)
	for i := 0; i < len(data) && !w.zeroes; i += 8 {
		binary.BigEndian.PutUint32(data[i:], w.number)
		binary.BigEndian.PutUint32(data[i+4:], uint32(w.offset+i))
	}
	return data
}

// floors has, for each cell, the start of the last write that is promised to be there.
// The cell must not hold the data of a call that had returned before then. Calls that overlap in time have no order.
type floors []tick

// model knows what each cell of the disk may hold.
type model struct {
	disk *volatile.Disk

	mu     sync.Mutex
	now    tick
	writes []*write // by number
	// visible is what a read must show, and durable what must survive a power loss.
	// owed is what a flush that succeeds must make durable. It is ahead of visible once a power loss has taken a write.
	visible, durable, owed floors
	// fencedAt is when a preemption of the host's key had ended.
	fencedAt tick
}

// newModel fills the disk with write 0.
func newModel(disk *volatile.Disk) *model {
	const cells = volatile.Size / cellSize
	m := &model{
		disk: disk, fencedAt: never, visible: make(floors, cells), durable: make(floors, cells), owed: make(floors, cells),
	}
	first := m.begin(wholeDisk, false)
	disk.Store(first.data(), 0)
	disk.FlushAll()
	m.abandon(first)
	return m
}

func (m *model) tickLocked() tick {
	m.now++
	return m.now
}

// begin notes a write that is about to be called.
func (m *model) begin(s span, zeroes bool) *write {
	m.mu.Lock()
	defer m.mu.Unlock()
	w := &write{
		span: s, number: uint32(len(m.writes)), zeroes: zeroes, start: m.tickLocked(), end: never,
		losses: m.disk.PowerLosses(),
	}
	m.writes = append(m.writes, w)
	return w
}

// abandon notes the return of a write that promises nothing. It must still not land after a later one.
func (m *model) abandon(w *write) {
	m.mu.Lock()
	defer m.mu.Unlock()
	w.end = m.tickLocked()
}

// complete notes the success of a write, and checks that the disk has it.
func (m *model) complete(w *write, durable bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	w.end = m.tickLocked()
	if w.start > m.fencedAt {
		return errNotFenced
	}
	first, end := w.cells()
	kept := durable || w.losses == m.disk.PowerLosses()
	for i := first; i < end; i++ {
		m.owed[i] = max(m.owed[i], w.start)
		if kept {
			m.visible[i] = max(m.visible[i], w.start)
		}
		if durable {
			m.durable[i] = max(m.durable[i], w.start)
		}
	}
	if durable {
		return m.checkMediumLocked(w.span)
	}
	return m.checkCacheLocked(w.span)
}

// beginRead returns the check for the data of a read that is about to be called.
func (m *model) beginRead(s span) (check func(data []byte) error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	visible, durable, losses := slices.Clone(m.visible), slices.Clone(m.durable), m.disk.PowerLosses()
	return func(data []byte) error {
		m.mu.Lock()
		defer m.mu.Unlock()
		if losses != m.disk.PowerLosses() {
			visible = durable
		}
		return m.compareLocked(data, s.offset, visible, errStale)
	}
}

// beginFlush returns the check for the success of a flush that is about to be called.
func (m *model) beginFlush() (check func() error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	owed := slices.Clone(m.owed)
	return func() error {
		m.mu.Lock()
		defer m.mu.Unlock()
		for i, floor := range owed {
			m.durable[i] = max(m.durable[i], floor)
		}
		return m.checkMediumLocked(wholeDisk)
	}
}

// losePower drops the disk's cache. No command may be half done.
func (m *model) losePower(random *rand.Rand) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.disk.DropCache(random)
	copy(m.visible, m.durable)
}

// forgive ends the duty to report writes that a power loss has taken, as a new process knows nothing of them.
func (m *model) forgive() {
	m.mu.Lock()
	defer m.mu.Unlock()
	copy(m.owed, m.visible)
}

// fence notes that no write that begins from now on may reach the disk.
func (m *model) fence() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fencedAt = m.tickLocked()
}

// checkCache compares the disk with the model, without going through the host.
func (m *model) checkCache(s span) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.checkCacheLocked(s)
}

func (m *model) checkCacheLocked(s span) error {
	return m.compareLocked(m.disk.Cached(s.offset, s.length), s.offset, m.visible, errStale)
}

func (m *model) checkMediumLocked(s span) error {
	if err := m.checkCacheLocked(s); err != nil { // which names the cause better
		return err
	}
	return m.compareLocked(m.disk.Durable(s.offset, s.length), s.offset, m.durable, errNotDurable)
}

// compareLocked fails with tooOld if a cell of data is below its floor.
func (m *model) compareLocked(data []byte, offset int, floors floors, tooOld error) error {
	for at := offset; len(data) > 0; at, data = at+cellSize, data[cellSize:] {
		w, floor := m.sourceLocked(data[:cellSize], at), floors[at/cellSize]
		switch {
		case w == nil:
			return fmt.Errorf("%w: offset %d has %x", errMisplaced, at, data[:cellSize])
		case w.end < floor:
			i := slices.IndexFunc(m.writes, func(later *write) bool { return later.start == floor })
			return fmt.Errorf("%w: offset %d has write %d, which ended before write %d began", tooOld, at, w.number, i)
		case w.start > m.fencedAt && !w.zeroes:
			return fmt.Errorf("%w: offset %d has write %d", errNotFenced, at, w.number)
		}
	}
	return nil
}

var zeroCell [cellSize]byte

// sourceLocked returns the write that a cell comes from, or nil. For zeroes, that is the last one that it can be.
func (m *model) sourceLocked(cell []byte, offset int) (source *write) {
	covers := func(w *write) bool { return w.offset <= offset && offset < w.offset+w.length }
	if bytes.Equal(cell, zeroCell[:]) {
		for _, w := range m.writes {
			if w.zeroes && covers(w) && (source == nil || w.end > source.end) {
				source = w
			}
		}
		return source
	}
	number := binary.BigEndian.Uint32(cell)
	if int64(number) >= int64(len(m.writes)) || !covers(m.writes[number]) {
		return nil
	}
	for i := 0; i < cellSize; i += 8 {
		if binary.BigEndian.Uint64(cell[i:]) != uint64(number)<<32|uint64(offset+i) {
			return nil
		}
	}
	return m.writes[number]
}
