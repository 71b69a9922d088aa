package nbd

import (
	"context"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/support/bufpool"
)

// Our choices. Past its budget, a client's requests are not read.
const (
	maxRequests = 128
	// sharedBytes is split evenly among the clients, so that one which stalls holds no other up.
	sharedBytes = 2 * maxPayload
)

// budget is the buffers that one client holds. One goroutine at a time borrows, and any gives back.
type budget struct {
	clients         *atomic.Int64
	requests, bytes atomic.Int64
	returned        chan struct{} // capacity 1
}

// TryGet returns nil unless the client may have another buffer. It may always have one.
func (b *budget) TryGet(size int) *bufpool.Buffer {
	share := min(sharedBytes/b.clients.Load(), maxPayload)
	n := b.requests.Load()
	if n > 0 && (n >= maxRequests || b.bytes.Load()+int64(size) > share) {
		return nil
	}
	b.requests.Add(1)
	b.bytes.Add(int64(size))
	return bufpool.Get(size)
}

// Get waits until the client may have another buffer.
func (b *budget) Get(ctx context.Context, size int) (*bufpool.Buffer, error) {
	for ctx.Err() == nil {
		if buf := b.TryGet(size); buf != nil {
			return buf, nil
		}
		select {
		case <-b.returned:
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}

// Put gives a buffer back, and wakes a Get that waits.
func (b *budget) Put(buf *bufpool.Buffer) {
	b.bytes.Add(-int64(len(buf.B)))
	b.requests.Add(-1)
	buf.Put()
	select {
	case b.returned <- struct{}{}:
	default:
	}
}
