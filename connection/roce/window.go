package roce

import (
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/support/flowcontrol"
)

// page is the unit of a transfer.
const page = 4 << 10

// Our choices.
const (
	// readsPerWindow lets the others fill the path while one read ends and the next is asked for.
	// The packets of a later read also show that the end of one is lost.
	readsPerWindow = 3
	// minLargestOut keeps a database's page in one piece. The pacer handles windows below it.
	minLargestOut = 16 << 10
)

// payloadBuffer returns the bytes of payload that the socket can queue.
// The kernel charges a queued datagram about twice its size.
func (e *Endpoint) payloadBuffer() int { return e.socket.ReceiveBuffer() / 2 }

// Window is that of connection.Conn. The connections that await data divide the socket's buffer among them.
func (q *queuePair) Window() flowcontrol.Window {
	path, share := int(q.readWindow.Load()), q.e.payloadBuffer()/max(int(q.e.readers.Load()), 1)
	w := flowcontrol.Window{
		In: min(path, share), LargestIn: max(min(path/readsPerWindow, share)/page, 1) * page, Recovering: q.gap.Load(),
	}
	// After a loss, soft RoCE discards the rest of a READ's response before it asks again.
	if out := int(q.responseWindow.Load()); out > 0 {
		w.LargestOut = max(out/2/page*page, minLargestOut)
	}
	return w
}

// noteWindowsLocked brings the copies of the windows and the endpoint's count of readers up to date.
func (q *queuePair) noteWindowsLocked() {
	update(&q.readWindow, q.machine.ReadWindow())
	update(&q.responseWindow, q.machine.ResponseWindow())
	reading := q.machine.AwaitsWrites()
	switch {
	case reading == q.reading:
	case reading:
		q.e.readers.Add(1)
	default:
		q.e.readers.Add(-1)
	}
	q.reading = reading
}

// update spares the store if it can, as that is far slower than a load.
func update(v *atomic.Int64, n int) {
	if v.Load() != int64(n) {
		v.Store(int64(n))
	}
}

// noteGapLocked brings the copy of the machine's AwaitsRetransmission up to date.
func (q *queuePair) noteGapLocked() {
	if gap := q.machine.AwaitsRetransmission(); gap != q.gap.Load() {
		q.gap.Store(gap)
	}
}
