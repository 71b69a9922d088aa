package session_test

import (
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/flowcontrol"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
)

// limitedLink registers only so many bytes at once, as an adapter's connection does.
// As with a memory window, a revoked region is free only a little later.
type limitedLink struct {
	*connection.Conn

	mu     sync.Mutex
	free   int
	onRoom func()
}

func limitMemory(conn *connection.Conn, size int) *connection.Conn {
	return connection.NewConn(&limitedLink{Conn: conn, free: size})
}

func (l *limitedLink) Window() flowcontrol.Window { return flowcontrol.Window{} }

func (l *limitedLink) OnRoom(notify func()) { l.onRoom = notify }

func (l *limitedLink) Register(buf []byte, access connection.Access) (connection.Region, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(buf) > l.free {
		return connection.Region{}, connection.ErrFull
	}
	l.free -= len(buf)
	return l.Conn.Register(buf, access)
}

func (l *limitedLink) Revoke(r connection.Region, claimed int) (int, error) {
	time.AfterFunc(time.Microsecond, func() {
		l.mu.Lock()
		l.free += int(r.Len)
		l.mu.Unlock()
		l.onRoom()
	})
	return l.Conn.Revoke(r, claimed)
}

func TestALargeReadWaitsForMemoryAndIsNotOvertaken(t *testing.T) {
	const small, large = 4 << 10, 64 << 10
	run(t, setup{memory: large}, func(t *testing.T, r *rig) {
		r.setFault(hold)
		results := make(chan error, 3)
		for _, size := range []int{small, large, small} {
			go func() {
				_, err := r.lun.ReadAt(make([]byte, size), 0)
				results <- err
			}()
			testbed.Settle()
		}
		for _, size := range []uint32{small, large, small} {
			commands := r.received()
			check.Equal(t, len(commands), 1)
			check.Equal(t, commands[0].Buffers[0].Len, size)
			commands[0].execute()
			check.NoError(t, <-results)
		}
	})
}
