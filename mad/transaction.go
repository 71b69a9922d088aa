package mad

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
)

// maxRedirects bounds the redirects of one transaction. It is our choice: one hop is normal, and a loop must end.
const maxRedirects = 4

// Result is the outcome of a transaction.
type Result struct {
	// Reply is the response, if there was one.
	Reply Message
	// Retries counts how often the request was sent again, over all
	// windows of an RMPP transfer, and also when the transaction failed.
	Retries int
}

// Do sends request under a TID of its own and waits for the response. Either may travel by RMPP.
// A busy peer is asked again after the attempt's wait, and redirects are followed. The error is a
// [*StatusError] or an [*AbortError], or wraps [ErrTimeout], the context's cause, the port's
// send error or [net.ErrClosed].
func (e *Engine) Do(ctx context.Context, to Addr, request Message) (Result, error) {
	c := call{Engine: e}
	return c.do(ctx, to, request)
}

// call is the state of one transaction or transfer, across its hops.
type call struct {
	*Engine
	retries  int
	lane     *lane       // if the class has limits
	deadline time.Time   // of those
	timed    atomic.Bool // a deadline has replaced the limit on attempts
}

func (c *call) countRetry() {
	c.retries++
	c.retried.Add(1)
}

func (c *call) do(ctx context.Context, to Addr, request Message) (Result, error) {
	release, err := c.admit(ctx, request.Class)
	if err != nil {
		return Result{}, err
	}
	defer release()
	for hop := 0; ; hop++ {
		reply, err := c.ask(ctx, to, request)
		switch r := (Result{reply, c.retries}); {
		case err != nil || reply.Status == 0:
			return r, err
		case reply.Status&ib.StatusRedirect == 0 || hop == maxRedirects:
			return r, &StatusError{reply.Status}
		}
		next, err := ib.Addr(to).Redirected(reply.Data[ib.ClassHeaderLen(request.Class):])
		if err != nil {
			return Result{reply, c.retries}, fmt.Errorf("redirect from %v: %w", to, err)
		}
		to = Addr(next)
	}
}

// Transaction is a request in progress. It is safe for concurrent use.
type Transaction struct {
	call   call
	to     Addr
	cancel context.CancelCauseFunc
	ended  chan struct{}
	result Result // readable after ended, like err
	err    error

	mu    sync.Mutex
	timer *time.Timer
}

// Start is [Engine.Do] without waiting. The caller must call Wait.
func (e *Engine) Start(ctx context.Context, to Addr, request Message) *Transaction {
	t := &Transaction{call: call{Engine: e}, to: to, ended: make(chan struct{})}
	ctx, t.cancel = context.WithCancelCause(ctx)
	go func() {
		defer close(t.ended)
		defer t.Cancel()
		t.result, t.err = t.call.do(ctx, to, request)
		timeout, ok := context.Cause(ctx).(timeoutError) //nolint:errorlint // only SetTimeout's own
		if ok && t.err != nil {
			t.err = timeout.error
			e.timedOut.Add(1)
		}
	}()
	return t
}

type timeoutError struct{ error }

// Wait returns what [Engine.Do] would.
func (t *Transaction) Wait() (Result, error) {
	<-t.ended
	return t.result, t.err
}

// Cancel fails the transaction with [context.Canceled], unless it has ended.
func (t *Transaction) Cancel() { t.cancel(nil) }

// SetTimeout makes the transaction fail with [ErrTimeout] d from now, instead of
// when its attempts run out or at a time set earlier. Until then it keeps trying.
func (t *Transaction) SetTimeout(d time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.timer != nil {
		t.timer.Stop()
	}
	t.call.timed.Store(true)
	t.timer = time.AfterFunc(d, func() { t.cancel(timeoutError{fmt.Errorf("%w from %v within %v", ErrTimeout, t.to, d)}) })
}
