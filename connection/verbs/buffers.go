//go:build verbs

package verbs

import (
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/verbs/internal/pool"
	"github.com/srpinit/srpinit/connection/verbs/internal/rdma"
)

const (
	// opsPerWindow is the ops that a window can have outstanding: its binding and its invalidation.
	opsPerWindow = 2
	// maxWindows keeps the send queue within the limit of any adapter. It is our choice.
	maxWindows = 512
)

// windows returns how many a link has. Each command that has ended may still hold one while the next has another.
func (c Config) windows() int { return min(2*(c.QueueDepth+spareMessages), maxWindows) }

// buffers is the registered memory that stands in for the callers' buffers.
//
// With windows it is one area, which is closed to the peer but for a window on each piece. A piece is used again only
// when the invalidation of its window has completed. Without windows, each direction has an area that is always open.
type buffers struct {
	peerReads, peerWrites *area

	// Windows are made as they are first needed. They are then used in turn, because a key has only 256 values.
	unmade int
	idle   fifo[rdma.Window]
	// revoked waits for an invalidation to be added, and closing for that to complete.
	revoked, closing fifo[closingPiece]
	revokedBytes     int
}

// area is one registration.
type area struct {
	memory *rdma.Memory
	free   *pool.Pool
	pieces []piece // by their first page
}

// piece is the part of an area that stands in for one buffer.
type piece struct {
	buf    []byte
	window rdma.Window
	mark   pool.Mark
	key    connection.RKey
	access connection.Access // zero unless it is registered
}

// closingPiece is one whose buffer has been revoked, and whose window may still be valid.
type closingPiece struct {
	op             rdma.Sequence
	window         rdma.Window
	offset, length int
}

// open does without windows if the adapter cannot make one.
func (b *buffers) open(qp *rdma.QueuePair, size, windows int) (err error) {
	if windows > 0 {
		if first, err := qp.NewWindow(); err == nil {
			b.unmade, b.idle = windows-1, newFIFO[rdma.Window](windows)
			b.revoked, b.closing = newFIFO[closingPiece](windows), newFIFO[closingPiece](windows)
			b.idle.push(first)
			b.peerReads, err = newArea(qp, size, rdma.Windowed)
			b.peerWrites = b.peerReads
			return err
		}
	}
	b.peerReads, err = newArea(qp, size/2, rdma.PeerReads)
	if err != nil {
		return err
	}
	b.peerWrites, err = newArea(qp, size/2, rdma.PeerWrites)
	return err
}

func newArea(qp *rdma.QueuePair, size int, use rdma.Use) (*area, error) {
	memory, err := qp.Register(size, use)
	if err != nil {
		return nil, err
	}
	return &area{memory: memory, free: pool.New(size), pieces: make([]piece, size/pool.PageSize)}, nil
}

func (b *buffers) hasWindows() bool { return b.peerReads == b.peerWrites }

// take fills a piece for buf, and adds the op that binds its window. It reports false if there is no room.
func (b *buffers) take(qp *rdma.QueuePair, buf []byte, access connection.Access) (_ connection.Region, ok bool) {
	a := b.peerReads
	if access == connection.RemoteWrite {
		a = b.peerWrites
	}
	if b.hasWindows() && !b.hasIdleWindow(qp) {
		return connection.Region{}, false
	}
	offset, ok := a.free.Take(len(buf))
	if !ok {
		return connection.Region{}, false
	}
	p := piece{buf: buf, key: a.memory.Key(), access: access}
	if shared := a.memory.Bytes[offset:][:len(buf)]; access == connection.RemoteWrite {
		p.mark = pool.NewMark(shared)
	} else {
		copy(shared, buf)
	}
	addr := a.memory.Addr(offset)
	if b.hasWindows() {
		p.window = b.idle.pop()
		qp.Bind(&p.window, addr, len(buf), access == connection.RemoteWrite)
		p.key = p.window.Key
	}
	a.pieces[offset/pool.PageSize] = p
	return connection.Region{Addr: addr, Key: p.key, Len: uint32(len(buf))}, true
}

// hasIdleWindow first makes a further window, until there are all or the adapter has no more.
func (b *buffers) hasIdleWindow(qp *rdma.QueuePair) bool {
	if b.unmade > 0 {
		b.unmade--
		if w, err := qp.NewWindow(); err == nil {
			b.idle.push(w)
		}
	}
	return !b.idle.empty()
}

// find returns the place of a registered piece, or nil.
func (b *buffers) find(r connection.Region) (_ *area, offset int) {
	for _, a := range [...]*area{b.peerReads, b.peerWrites} {
		at := r.Addr - a.memory.Addr(0)
		if at >= uint64(len(a.memory.Bytes)) || at%pool.PageSize != 0 {
			continue
		}
		if p := &a.pieces[at/pool.PageSize]; p.access != 0 && p.key == r.Key {
			return a, int(at)
		}
	}
	return nil, 0
}

// withKey returns the registered pieces that have a key.
func (b *buffers) withKey(key connection.RKey) (regions []connection.Region) {
	areas := []*area{b.peerReads, b.peerWrites}
	if b.hasWindows() {
		areas = areas[:1]
	}
	for _, a := range areas {
		for page := range a.pieces {
			if p := &a.pieces[page]; p.access != 0 && p.key == key {
				addr := a.memory.Addr(page * pool.PageSize)
				regions = append(regions, connection.Region{Addr: addr, Key: key, Len: uint32(len(p.buf))})
			}
		}
	}
	return regions
}

// give copies what the peer has written out of a piece, and frees that unless it has a window.
func (b *buffers) give(a *area, offset, claimed int) (moved int) {
	p := a.pieces[offset/pool.PageSize]
	a.pieces[offset/pool.PageSize] = piece{}
	claimed = min(max(claimed, 0), len(p.buf))
	moved = claimed
	if p.access == connection.RemoteWrite {
		shared := a.memory.Bytes[offset:][:len(p.buf)]
		moved = p.mark.Written(shared, claimed)
		copy(p.buf, shared[:min(moved, claimed)])
	}
	if b.hasWindows() {
		b.revoked.push(closingPiece{window: p.window, offset: offset, length: len(p.buf)})
		b.revokedBytes += len(p.buf)
	} else {
		a.free.Put(offset, len(p.buf))
	}
	return moved
}

// invalidate adds the op that invalidates the window of the oldest revoked piece.
func (b *buffers) invalidate(qp *rdma.QueuePair) {
	p := b.revoked.pop()
	b.revokedBytes -= p.length
	p.op = qp.Invalidate(p.window.Key)
	b.closing.push(p)
}

// retire frees the pieces whose windows have been invalidated.
func (b *buffers) retire(completed rdma.Sequence) {
	for !b.closing.empty() && b.closing.first().op <= completed {
		p := b.closing.pop()
		b.peerWrites.free.Put(p.offset, p.length)
		b.idle.push(p.window)
	}
}
