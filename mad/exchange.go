package mad

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad/internal/rmpp"
)

// transactionID is the low half of a TID. Linux's umad overwrites the high half.
type transactionID uint32

// exchange is one request to one address under one TID.
type exchange struct {
	to      Addr
	request Message
	outcome chan outcome // capacity 1; filled by whoever takes the exchange off the table

	// Guarded by Engine.mu.
	busy     bool     // the peer has answered busy
	response *inbound // an RMPP response has begun
}

type outcome struct {
	reply Message
	err   error
}

// ask runs one hop. An RMPP transfer is remembered by its TID, so after one, a busy peer is asked under another.
func (c *call) ask(ctx context.Context, to Addr, request Message) (Message, error) {
	for n := 1; ; n++ {
		reply, err := c.exchange(ctx, to, request)
		if err != nil || reply.Status&ib.StatusBusy == 0 {
			return reply, err
		}
		if !c.mayTry(n + 1) {
			return Message{}, &StatusError{ib.StatusBusy}
		}
		if _, err := c.await(ctx, nil, time.After(c.wait(n))); !errors.Is(err, errWaited) {
			return Message{}, err
		}
		c.countRetry()
	}
}

// exchange sends a request until it is answered.
// Every attempt has the same TID, so a slow answer to any of them counts.
func (c *call) exchange(ctx context.Context, to Addr, request Message) (Message, error) {
	x := &exchange{to: to, request: request, outcome: make(chan outcome, 1)}
	c.register(x)
	defer c.abandon(x)
	prompt := x.request.mad()
	if request.RMPP {
		out, err := c.begin(to, prompt, true)
		if err != nil {
			return Message{}, err
		}
		defer c.forget(out)
		if err := c.transmit(ctx, out); err != nil {
			return Message{}, err
		}
		prompt = rmpp.Switch(out.headers) // from here on, the response's timer replaces the ACK's
	}
	return c.awaitResponse(ctx, x, prompt)
}

func (c *call) awaitResponse(ctx context.Context, x *exchange, prompt ib.MAD) (Message, error) {
	var waited time.Duration
	began := time.Now()
	n := 1
	for ; c.mayTry(n) && !c.answered(x); n++ {
		if err := context.Cause(ctx); err != nil {
			return Message{}, err
		}
		wait := c.wait(n)
		if err := c.send(x.to, prompt, wait); err != nil {
			return Message{}, err
		}
		if n > 1 {
			c.countRetry()
		}
		if reply, err := c.await(ctx, x.outcome, time.After(wait)); !errors.Is(err, errWaited) {
			if err == nil && !reply.RMPP {
				c.learn(time.Since(began))
			}
			return reply, err
		}
		waited += wait
	}
	c.mu.Lock()
	answered, busy := c.answeredLocked(x), x.busy
	c.mu.Unlock()
	switch {
	case answered: // an RMPP response has a deadline of its own
		return c.await(ctx, x.outcome, nil)
	case busy:
		return Message{}, &StatusError{ib.StatusBusy}
	}
	c.timedOut.Add(1)
	if c.lane != nil {
		return Message{}, fmt.Errorf("%w from %v within %v", ErrTimeout, x.to, c.lane.Timeout)
	}
	return Message{}, fmt.Errorf("%w from %v after %d attempts in %v", ErrTimeout, x.to, n-1, waited)
}

var errWaited = errors.New("the wait is over")

func (e *Engine) await(ctx context.Context, outcomes <-chan outcome, timer <-chan time.Time) (Message, error) {
	select {
	case o := <-outcomes:
		return o.reply, o.err
	case <-timer:
		return Message{}, errWaited
	case <-ctx.Done():
		return Message{}, context.Cause(ctx)
	case <-e.done:
		return Message{}, e.err
	}
}

func (e *Engine) answered(x *exchange) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.answeredLocked(x)
}

func (e *Engine) answeredLocked(x *exchange) bool { return x.response != nil || len(x.outcome) > 0 }

func (e *Engine) register(x *exchange) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.lastID++
	for e.lastID == 0 || e.pending[e.lastID] != nil { // OpenSM mistreats TID 0
		e.lastID++
	}
	e.pending[e.lastID], x.request.TID = x, TID(e.lastID)
}

// abandon takes x off the table, and tells the peer if it is still sending the response.
func (e *Engine) abandon(x *exchange) {
	e.mu.Lock()
	e.finishLocked(x, outcome{})
	response := x.response
	e.mu.Unlock()
	if response != nil {
		e.giveUp(response, ib.RMPPUnspecified, nil)
	}
}

// finishLocked ends x with o, unless it has ended.
func (e *Engine) finishLocked(x *exchange, o outcome) {
	if id := transactionID(x.request.TID); e.pending[id] == x {
		delete(e.pending, id)
		x.outcome <- o
		e.releaseLocked(sentID(x.to, x.request.mad()), o.err)
	}
}

// findLocked returns the exchange that a response belongs to, or nil.
func (e *Engine) findLocked(from Addr, m ib.MAD) *exchange {
	x := e.pending[transactionID(m.TID)]
	if x == nil || x.request.Class != m.Class || !x.to.samePort(from) {
		return nil
	}
	return x
}

// accepts reports whether a response is about the right attribute. A failure need not be.
func (x *exchange) accepts(m ib.MAD) bool { return m.Status != 0 || m.Attribute == x.request.Attribute }

// complete hands a response to its exchange, and reports whether there was one.
func (e *Engine) complete(from Addr, m Message) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch x := e.findLocked(from, m.mad()); {
	case x == nil || !x.accepts(m.mad()):
		return false
	case m.Status&ib.StatusBusy != 0 && !x.request.RMPP && !m.RMPP:
		x.busy = true
	default:
		e.finishLocked(x, outcome{reply: m})
	}
	return true
}
