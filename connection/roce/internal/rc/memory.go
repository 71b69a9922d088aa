package rc

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// maxTransfer keeps one message's PSNs within half the sequence space at the smallest MTU.
const maxTransfer = 1 << 30

// Memory is the buffers that the peer may reach. A key returns only after 2³² others.
type Memory struct {
	lastKey ib.RKey
	regions map[ib.RKey]*region
	spare   []*region
	// writable is the bytes that are open for WRITEs.
	writable int
}

type region struct {
	buf    []byte
	access connection.Access
	moved  []span // sorted, and apart from each other
}

type span struct{ start, end int }

var errNoSuchKey = errors.New("no such key")

// base is a region's address. It reveals nothing of our address space.
func base(key ib.RKey) uint64 { return uint64(key) << 31 }

// Register opens buf to the peer.
func (m *Memory) Register(buf []byte, access connection.Access) (connection.Region, error) {
	if len(buf) > maxTransfer {
		return connection.Region{}, fmt.Errorf("cannot register %d bytes: the limit is %d", len(buf), maxTransfer)
	}
	if m.regions == nil {
		m.lastKey = ib.RKey(rand.Uint32())
		m.regions = make(map[ib.RKey]*region)
	}
	m.lastKey++
	for m.lastKey == 0 || m.regions[m.lastKey] != nil {
		m.lastKey++
	}
	var r *region
	if last := len(m.spare) - 1; last >= 0 {
		r, m.spare = m.spare[last], m.spare[:last]
	} else {
		r = new(region)
	}
	r.buf = buf
	r.access = access
	r.moved = r.moved[:0]
	m.regions[m.lastKey] = r
	if access == connection.RemoteWrite {
		m.writable += len(buf)
	}
	return connection.Region{Addr: base(m.lastKey), Key: m.lastKey, Len: uint32(len(buf))}, nil
}

// Invalidate revokes key and returns how many leading bytes of its buffer were moved.
func (m *Memory) Invalidate(key ib.RKey) (moved int, err error) {
	r := m.regions[key]
	if r == nil {
		return 0, errNoSuchKey
	}
	if len(r.moved) > 0 && r.moved[0].start == 0 {
		moved = r.moved[0].end
	}
	if r.access == connection.RemoteWrite {
		m.writable -= len(r.buf)
	}
	delete(m.regions, key)
	r.buf, m.spare = nil, append(m.spare, r)
	return moved, nil
}

func (m *Memory) revokeAll() { clear(m.regions) }

// find returns the region that grants access to all of want, and want's offset in it.
func (m *Memory) find(want ib.RETH, access connection.Access) (r *region, offset int) {
	r = m.regions[want.Key]
	if r == nil || r.access != access {
		return nil, 0
	}
	start, size := want.Addr-base(want.Key), uint64(len(r.buf))
	if start > size || uint64(want.Len) > size-start {
		return nil, 0
	}
	return r, int(start)
}

// allows reports whether the peer may access want. An empty range needs no key.
func (m *Memory) allows(want ib.RETH, access connection.Access) bool {
	r, _ := m.find(want, access)
	return r != nil || want.Len == 0
}

// move returns the first n bytes of what remains of a transfer, records them as moved and advances.
func (m *Memory) move(remaining *ib.RETH, n int, access connection.Access) (buf []byte, ok bool) {
	if remaining.Len == 0 {
		return nil, true
	}
	r, offset := m.find(*remaining, access)
	if r == nil {
		return nil, false
	}
	r.record(span{offset, offset + n})
	remaining.Addr, remaining.Len = remaining.Addr+uint64(n), remaining.Len-uint32(n)
	return r.buf[offset : offset+n], true
}

// record merges s into the moved spans. A peer that scatters
// beyond the limit loses the record, so its transfer looks short.
func (r *region) record(s span) {
	const maxSpans = 1024
	first := 0
	for first < len(r.moved) && r.moved[first].end < s.start {
		first++
	}
	after := first
	for ; after < len(r.moved) && r.moved[after].start <= s.end; after++ {
		s = span{min(s.start, r.moved[after].start), max(s.end, r.moved[after].end)}
	}
	if after > first || len(r.moved) < maxSpans {
		r.moved = slices.Replace(r.moved, first, after, s)
	}
}
