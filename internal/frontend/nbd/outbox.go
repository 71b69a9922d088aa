package nbd

import (
	"slices"
	"sync"
)

// maxReplies is our choice: how many replies one system call sends. Linux takes 1024 parts.
const maxReplies = 128

// outbox is the replies that wait for a client, in the order in which their requests have ended.
// Any goroutine may add. The rest is for the one that serves the client.
type outbox struct {
	mu    sync.Mutex
	added []*request

	queue []*request
	sent  int // the bytes of the first reply that have left
	parts [][]byte
}

func (o *outbox) add(r *request) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.added = append(o.added, r)
}

// collect queues what has been added.
func (o *outbox) collect() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue = append(o.queue, o.added...)
	o.added = o.added[:0]
}

func (o *outbox) empty() bool { return len(o.queue) == 0 }

// send writes as much of the queue as s takes at once. It passes each request whose reply has left to done.
// After a failure, half a reply may be out. So it hangs up, and passes all the others too.
func (o *outbox) send(s stream, done func(r *request, delivered bool)) (failure error) {
	for more := !o.empty(); more; {
		batch := o.queue[:min(len(o.queue), maxReplies)]
		n, err := s.Write(o.unsent(batch))
		clear(o.parts)
		ended := len(o.queue)
		if err == nil {
			ended = o.advance(batch, n)
		} else {
			s.HangUp()
			o.sent, failure = 0, err
		}
		for _, r := range o.queue[:ended] {
			done(r, err == nil)
		}
		o.queue = slices.Delete(o.queue, 0, ended)
		more = ended == len(batch) && !o.empty()
	}
	return failure
}

// unsent returns the bytes of the first replies that have not left.
func (o *outbox) unsent(batch []*request) [][]byte {
	o.parts = o.parts[:0]
	skip := o.sent
	for _, r := range batch {
		for _, part := range [...][]byte{r.reply[:], r.payload} {
			if skip < len(part) {
				o.parts = append(o.parts, part[skip:])
			}
			skip = max(skip-len(part), 0)
		}
	}
	return o.parts
}

// advance counts n more bytes as sent, and returns how many replies they complete.
func (o *outbox) advance(batch []*request, n int) (complete int) {
	o.sent += n
	for _, r := range batch {
		size := replyLen + len(r.payload)
		if o.sent < size {
			break
		}
		o.sent -= size
		complete++
	}
	return complete
}
