package mad

import (
	"context"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// maxRedirects is our choice: one hop is normal, and a loop must end.
const maxRedirects = 4

// transactionID is the low half of a TID. Linux's umad overwrites the high half.
type transactionID uint32

type transaction struct {
	to        Addr
	class     Class
	attribute Attribute
	reply     chan Message // capacity 1; filled by whoever takes the transaction off the table
	busy      bool         // the peer has answered busy; guarded by Engine.mu
}

// Result is the outcome of a transaction.
type Result struct {
	// Reply is the response, if there was one.
	Reply Message
	// Retries counts how often the request was sent again, also when the transaction failed.
	Retries int
}

// Do sends request under a TID of its own and waits for the response. A busy peer is asked again
// after the attempt's wait, and redirects are followed. The error is a [*StatusError], or wraps
// [ErrTimeout], the context's cause, the port's send error or [net.ErrClosed].
func (e *Engine) Do(ctx context.Context, to Addr, request Message) (Result, error) {
	var r Result
	for hop := 0; ; hop++ {
		var err error
		if r.Reply, err = e.exchange(ctx, to, request, &r.Retries); err != nil {
			return r, err
		}
		switch status := r.Reply.Status; {
		case status == 0:
			return r, nil
		case status&ib.StatusRedirect == 0 || hop == maxRedirects:
			return r, &StatusError{status}
		}
		next, err := ib.Addr(to).Redirected(r.Reply.Data[ib.ClassHeaderLen(request.Class):])
		if err != nil {
			return r, fmt.Errorf("redirect from %v: %w", to, err)
		}
		to = Addr(next)
	}
}

// exchange runs one hop. Every attempt has the same TID, so a slow answer to any of them counts.
func (e *Engine) exchange(ctx context.Context, to Addr, request Message, retries *int) (Message, error) {
	tx := &transaction{to: to, class: request.Class, attribute: request.Attribute, reply: make(chan Message, 1)}
	id := e.register(tx)
	defer e.unregister(id, tx)
	request.TID = TID(id)

	var waited time.Duration
	for n := 1; n <= e.cfg.Attempts; n++ {
		if err := context.Cause(ctx); err != nil {
			return Message{}, err
		}
		wait := min(e.cfg.Timeout*time.Duration(n*n), e.cfg.MaxTimeout)
		if err := e.send(to, request, wait); err != nil {
			return Message{}, err
		}
		if n > 1 {
			*retries++
			e.retried.Add(1)
		}
		select {
		case reply := <-tx.reply:
			return reply, nil
		case <-time.After(wait):
			waited += wait
		case <-ctx.Done():
			return Message{}, context.Cause(ctx)
		case <-e.done:
			return Message{}, e.err
		}
	}
	if !e.unregister(id, tx) { // the reply won the race with the last timer
		return <-tx.reply, nil
	}
	if tx.busy {
		return Message{}, &StatusError{ib.StatusBusy}
	}
	e.timedOut.Add(1)
	return Message{}, fmt.Errorf("%w from %v after %d attempts in %v", ErrTimeout, to, e.cfg.Attempts, waited)
}

func (e *Engine) register(tx *transaction) transactionID {
	e.mu.Lock()
	defer e.mu.Unlock()
	for {
		e.lastID++
		if e.lastID != 0 && e.pending[e.lastID] == nil { // OpenSM mistreats TID 0
			e.pending[e.lastID] = tx
			return e.lastID
		}
	}
}

func (e *Engine) unregister(id transactionID, tx *transaction) (wasPending bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.pending[id] != tx {
		return false
	}
	delete(e.pending, id)
	return true
}

// complete hands a response to its transaction, and reports whether there was one.
func (e *Engine) complete(from Addr, m Message) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	id := transactionID(m.TID)
	tx := e.pending[id]
	if tx == nil || tx.class != m.Class || !tx.to.samePort(from) {
		return false
	}
	if m.Status&ib.StatusBusy != 0 {
		tx.busy = true
		return true
	}
	if m.Status == 0 && m.Attribute != tx.attribute {
		return false
	}
	delete(e.pending, id)
	tx.reply <- m
	return true
}
