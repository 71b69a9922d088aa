package umad

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"math"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/mad"
)

// requestID identifies a request. It leaves out the high half of the TID, which the kernel overwrites.
type requestID struct {
	class mad.Class
	tid   uint32
}

type request struct {
	header   header
	datagram []byte // nil in the table once it is written
	deadline time.Time
	// notices is the timeouts that are yet to be read. A repeat can be written before the last one's is.
	notices int
}

// write has the kernel await the response until the deadline. Without a timeout it would drop it.
func (r request) write(device io.Writer) error {
	r.header.TimeoutMS = uint32(min(max(1, time.Until(r.deadline).Milliseconds()), math.MaxInt32))
	_, err := device.Write(r.header.packet(r.datagram))
	return err
}

// pendingTable is the requests that the kernel may still hold. It refuses to send one of them
// again, and its timer is coarser than the engine's, so a repeat waits here for its timeout.
type pendingTable map[requestID]request

func (t pendingTable) send(device io.Writer, id requestID, r request) error {
	old, held := t[id]
	r.notices = old.notices
	switch err := r.write(device); {
	case err == nil:
		r.datagram, r.notices = nil, r.notices+1
	case held && errors.Is(err, unix.EINVAL):
		r.datagram = bytes.Clone(r.datagram)
	default:
		return err
	}
	const sweepAt, stale = 4096, time.Minute
	if !held && len(t)%sweepAt == sweepAt-1 { // the kernel does not report a failed transmission
		maps.DeleteFunc(t, func(_ requestID, r request) bool { return time.Since(r.deadline) > stale })
	}
	t[id] = r
	return nil
}

// timedOut handles the kernel's timeout of a request, and writes the repeat that was waiting for it.
func (t pendingTable) timedOut(device io.Writer, id requestID) {
	r := t[id]
	r.notices--
	t[id] = r
	if r.datagram == nil {
		if r.notices <= 0 {
			delete(t, id)
		}
		return
	}
	if err := t.send(device, id, r); err != nil { // a repeat that fails counts as lost
		delete(t, id)
	}
}
