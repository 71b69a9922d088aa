package roce

import (
	"fmt"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection/roce/internal/udp"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// spinTime is how long the reader polls before it sleeps.
// It is our choice: about what it costs to put a processor to sleep and wake it again.
const spinTime = 60 * time.Microsecond

// reader takes each batch from the socket through the queue pairs and their
// callbacks, and then lets each queue pair send all that the batch has caused.
// It runs on the endpoint's goroutine, on that of a driver that polls the socket, or on that of a timer.
type reader struct {
	e       *Endpoint
	deliver udp.Deliver // handle, bound once
	shared  udp.Shared  // nil if only the endpoint's goroutine can read the socket
	spins   bool        // there is another processor for everything else

	mu      sync.Mutex // held for a batch
	icrc    ib.ICRC
	packet  ib.Packet
	now     time.Time    // of this batch; zero until a queue pair needs it
	touched []*queuePair // those that had a packet in this batch
	owing   []*queuePair // those that have kept an acknowledgement back
}

func newReader(e *Endpoint, shared udp.Shared) *reader {
	r := &reader{e: e, shared: shared, spins: shared != nil && min(runtime.NumCPU(), runtime.GOMAXPROCS(0)) > 1}
	r.deliver = r.handle
	return r
}

func (r *reader) run() {
	e := r.e
	err := fmt.Errorf("RoCE socket: %w", e.socket.Serve(r.drain))
	e.mu.Lock()
	e.err = err
	qps := slices.Collect(maps.Values(e.qps))
	e.mu.Unlock()
	for _, q := range qps {
		q.Stop(err)
	}
	e.gsi.stop(err)
}

// drain reads until the socket is empty.
func (r *reader) drain() error {
	for {
		switch more, requested, err := r.read(false); {
		case err == nil && requested && r.spins:
			return r.spin()
		case err != nil || !more:
			return err
		}
	}
}

// spin polls for the answers to what callbacks have sent, for as long as those lead to more requests.
func (r *reader) spin() error {
	r.shared.Mute()
	defer r.shared.Unmute()
	for asked := time.Now(); ; {
		switch more, requested, err := r.read(false); {
		case err != nil:
			return err
		case requested:
			asked = time.Now()
		case more:
		case time.Since(asked) > spinTime:
			return nil
		default:
			_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // the peer may be waiting for this processor
		}
	}
}

// read handles one batch. It reports whether more may be waiting, and whether a request has gone out.
func (r *reader) read(keepAcks bool) (more, requested bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	more, err = r.e.socket.Read(r.deliver)
	for _, q := range r.touched {
		sent, owes := q.endBatch(r.now, keepAcks)
		requested = requested || sent
		if owes {
			r.owing = append(r.owing, q)
		}
	}
	clear(r.touched)
	r.now, r.touched = time.Time{}, r.touched[:0]
	return more, requested, err
}

// Poll handles one batch for a driver. Like catchUp it ignores an error, which the endpoint's goroutine also gets.
func (r *reader) Poll() { _, _, _ = r.read(true) }

// catchUp handles what waits in the kernel, within a bound.
func (r *reader) catchUp() {
	const batches = 64
	for i, more := 0, r.shared != nil; more && i < batches; i++ {
		more, _, _ = r.read(false)
	}
}

// Flush sends the acknowledgements that Poll has kept back.
func (r *reader) Flush() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range r.owing {
		q.flush()
	}
	clear(r.owing)
	r.owing = r.owing[:0]
}

func (r *reader) handle(from netip.AddrPort, tos udp.TOS, datagram []byte) {
	e, p := r.e, &r.packet
	if !r.icrc.Check(ib.Flow{Src: from, Dst: e.local}, datagram) || p.Parse(datagram) != nil {
		e.damaged.Add(1)
		return
	}
	if p.DestQP == ib.GSIQPN {
		e.gsi.deliver(from.Addr(), p)
		return
	}
	q := r.find(p.DestQP)
	if q == nil || q.peer.Addr() != from.Addr() || !ib.SamePartition(q.pkey, p.PKey) {
		e.dropped.Add(1)
		return
	}
	if r.now.IsZero() {
		r.now = time.Now()
	}
	if first := q.deliver(r.now, p, tos.Congested()); first {
		r.touched = append(r.touched, q)
	}
}

// find returns the queue pair with a number, or nil. It tries the batch's newest first, as packets come in runs.
func (r *reader) find(number ib.QPN) *queuePair {
	if last := len(r.touched) - 1; last >= 0 && r.touched[last].number == number {
		return r.touched[last]
	}
	r.e.mu.RLock()
	defer r.e.mu.RUnlock()
	return r.e.qps[number]
}
