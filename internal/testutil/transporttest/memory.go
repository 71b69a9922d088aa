package transporttest

import (
	"bytes"
	"errors"
	"hash/crc32"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const page = 4096

func (tr Transport) testTransfers(t *testing.T) {
	c := tr.dial(t)
	for _, size := range []uint32{1, 7, 8, 512, page, page + 1, 3*page + 9, 1 << 20} {
		in, out := make([]byte, size), pattern(size+1, size)
		writable, readable := c.register(in, connection.RemoteWrite), c.register(out, connection.RemoteRead)
		c.do(request{write, writable, size})
		check.Equal(t, c.do(request{Action: read, Region: readable}).Value, crc32.ChecksumIEEE(out))
		check.Equal(t, c.revoke(writable, len(in)), len(in))
		check.That(t, bytes.Equal(in, pattern(size, size)), "%d bytes differ", size)
		moved, err := c.Invalidate(readable.Key)
		check.NoError(t, err)
		check.Equal(t, moved, len(out))
		_, err = c.Revoke(writable, 0)
		check.That(t, err != nil, "a region was revoked twice")
	}
}

// testGaps has the peer claim more than it has written. Memory that is used again must not hide that.
func (tr Transport) testGaps(t *testing.T) {
	c := tr.dial(t)
	const size = 4 * page
	part := func(r connection.Region, start, end uint32) connection.Region {
		return connection.Region{Addr: r.Addr + uint64(start), Key: r.Key, Len: end - start}
	}
	for _, test := range []struct {
		written       [][2]uint32
		claimed, want int
	}{
		{[][2]uint32{{0, size}}, size, size},
		{nil, size, 0},
		{[][2]uint32{{0, page}}, size, page},
		{[][2]uint32{{0, 2 * page}, {3 * page, size}}, size, 2 * page},
		{[][2]uint32{{page, size}}, size, 0},
		{[][2]uint32{{0, 36}}, 36, 36},
	} {
		buf := make([]byte, size)
		region := c.register(buf, connection.RemoteWrite)
		for _, w := range test.written {
			c.do(request{write, part(region, w[0], w[1]), 5})
		}
		check.Equal(t, c.revoke(region, test.claimed), test.want)
		check.That(t, bytes.Equal(buf[:test.want], pattern(5, uint32(test.want))), "%v: the data differs", test.written)
	}
}

func (tr Transport) testWrongDirection(t *testing.T) {
	c, buf := tr.dial(t), pattern(1, page)
	c.wantEnd(request{write, c.register(buf, connection.RemoteRead), 2})
	check.That(t, bytes.Equal(buf, pattern(1, page)), "the buffer has changed")

	c = tr.dial(t)
	c.wantEnd(request{Action: read, Region: c.register(buf, connection.RemoteWrite)})
}

// testOutOfRange goes one byte too far, and then leaves the connection's memory.
func (tr Transport) testOutOfRange(t *testing.T) {
	for access, action := range map[connection.Access]action{connection.RemoteWrite: write, connection.RemoteRead: read} {
		c, memory := tr.dial(t), make([]byte, 2*page)
		region := c.register(memory[:page-1], access)
		region.Len++
		if tr.IgnoresRanges {
			c.do(request{action, region, 1})
			c.revoke(region, page)
			region = c.register(memory[:page-1], access)
			region.Addr += uint64(tr.Memory)
		}
		c.wantEnd(request{action, region, 1})
		check.That(t, bytes.Equal(memory[page-1:], make([]byte, page+1)), "memory behind the buffer has changed")
	}
}

// testRevokedKey uses a key after its buffer has been revoked, and another has taken its place.
func (tr Transport) testRevokedKey(t *testing.T) {
	c, buf := tr.dial(t), make([]byte, page)
	old := c.register(buf, connection.RemoteWrite)
	c.do(request{write, old, 1})
	c.revoke(old, page)
	next := c.register(make([]byte, page), connection.RemoteWrite)
	c.do(request{write, next, 2})
	if late := (request{write, old, 3}); tr.SharesKeys {
		c.do(late)
	} else {
		c.repeatUntilEnd(late)
	}
	check.That(t, bytes.Equal(buf, pattern(1, page)), "a revoked buffer has changed")

	tr.dial(t).wantEnd(request{write, next, 3}) // no key works on another connection
}

// testReuse sends a late write during the next transfer. Unless keys are shared, it must not land in that buffer.
func (tr Transport) testReuse(t *testing.T) {
	c, buf := tr.dial(t), make([]byte, page)
	old := c.register(make([]byte, page), connection.RemoteWrite)
	c.do(request{write, old, 1})
	c.revoke(old, page)
	next := c.register(buf, connection.RemoteWrite)
	c.do(request{write, next, 2})
	c.ask(request{write, old, 3})
	if _, err := c.next(); err == nil {
		c.revoke(next, page)
		check.Equal(t, bytes.Equal(buf, pattern(2, page)), !tr.SharesKeys)
	}
}

// testFullMemory keeps as many transfers outstanding as it can, until several times the memory has moved.
func (tr Transport) testFullMemory(t *testing.T) {
	const size, count = 192 << 10, 64
	c, room := tr.dial(t), make(chan struct{}, 1)
	c.OnRoom(func() {
		select {
		case room <- struct{}{}:
		default:
		}
	})
	var buffers [count][]byte
	asked, answered, full := uint32(0), 0, false
	for answered < count {
		for ; asked < count; asked++ {
			buffers[asked] = make([]byte, size)
			region, err := c.Register(buffers[asked], connection.RemoteWrite)
			if errors.Is(err, connection.ErrFull) {
				full = true
				break
			}
			check.NoError(t, err)
			c.ask(request{write, region, asked})
		}
		// It takes all the answers first, so that only the callback can tell it to go on.
		for ; answered < int(asked); answered++ {
			r := c.answer()
			check.Equal(t, c.revoke(r.Region, size), size)
			check.That(t, bytes.Equal(buffers[r.Value], pattern(r.Value, size)), "transfer %d differs", r.Value)
		}
		if asked < count {
			select {
			case <-room:
			case <-time.After(patience):
				t.Fatal("no callback has followed ErrFull")
			}
		}
	}
	check.Equal(t, full, tr.Memory > 0 && tr.Memory < size*count)
}
