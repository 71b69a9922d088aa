package roce

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// reader takes each batch from the socket through the queue pairs and their
// callbacks, and then lets each queue pair send all that the batch has caused.
type reader struct {
	*Endpoint
	icrc    ib.ICRC
	packet  ib.Packet
	now     time.Time    // of this batch; zero until a queue pair needs it
	touched []*queuePair // by this batch
}

func (e *Endpoint) read() {
	r := &reader{Endpoint: e}
	deliver := r.deliver
	var err error
	for err == nil {
		err = e.socket.Read(deliver)
		for _, q := range r.touched {
			q.endBatch()
		}
		clear(r.touched)
		r.now, r.touched = time.Time{}, r.touched[:0]
	}

	err = fmt.Errorf("RoCE socket: %w", err)
	e.mu.Lock()
	e.err = err
	qps := slices.Collect(maps.Values(e.qps))
	e.mu.Unlock()
	for _, q := range qps {
		q.Stop(err)
	}
	e.gsi.stop(err)
}

func (r *reader) deliver(from netip.AddrPort, datagram []byte) {
	p := &r.packet
	if !r.icrc.Check(ib.Flow{Src: from, Dst: r.local}, datagram) || p.Parse(datagram) != nil {
		r.damaged.Add(1)
		return
	}
	if p.DestQP == ib.GSIQPN {
		r.gsi.deliver(from.Addr(), p)
		return
	}
	r.mu.RLock()
	q := r.qps[p.DestQP]
	r.mu.RUnlock()
	if q == nil || q.peer.Addr() != from.Addr() || !ib.SamePartition(q.pkey, p.PKey) {
		r.dropped.Add(1)
		return
	}
	if r.now.IsZero() {
		r.now = time.Now()
	}
	if first := q.deliver(r.now, p); first {
		r.touched = append(r.touched, q)
	}
}
