package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/errcode"
)

var (
	errNotRunning = errors.New("the daemon is not running")
	errProtocol   = errors.New("cannot read the daemon's answer")
	errNoAnswer   = errors.New("the daemon does not answer")
)

// daemonIsBroken reports whether err comes from a daemon that runs and does not work.
// The caller must report that, where with any other error it can do without the daemon.
func daemonIsBroken(err error) bool {
	return errors.Is(err, errProtocol) || errors.Is(err, errNoAnswer)
}

// callOrStart sends a request, and starts the daemon if it is not running.
func (c Client) callOrStart(ctx context.Context, r api.Request) (answer api.Response, err error) {
	const attempts = 3 // the daemon may be just exiting, or may have just died
	for range attempts {
		answer, err = c.call(ctx, r)
		if !errors.Is(err, errNotRunning) {
			break
		}
		if err := c.Await(ctx); err != nil {
			return answer, err
		}
	}
	return answer, err
}

// callOnce sends a request to a running daemon, and copies the events in its answer to the log.
func (c Client) callOnce(ctx context.Context, r api.Request) (api.Response, error) {
	if c.Dir == "" {
		return api.Response{}, errNotRunning
	}
	conn, err := c.dial(context.WithoutCancel(ctx))
	switch {
	case errors.Is(err, syscall.ENOENT), errors.Is(err, syscall.ECONNREFUSED):
		return api.Response{}, errNotRunning
	case errors.Is(err, syscall.EAGAIN): // the socket's backlog is full
		return api.Response{}, c.explainNoAnswer()
	case err != nil:
		return api.Response{}, err
	}
	defer conn.Close()

	r.Version = api.ProtocolVersion
	r.Settings = c.Settings
	r.Network = convert.Network()
	r.Timeout = timeLeft(ctx)
	answer, err := c.exchangeInTime(ctx, conn, r)
	if err != nil {
		return api.Response{}, err
	}
	for _, event := range answer.Log {
		_, _ = c.Log.Write(event)
	}
	return answer, nil
}

func (c Client) dial(ctx context.Context) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "unix", c.Dir.Socket())
}

// timeLeft returns the time to ctx's deadline, or zero if it has none.
// It rounds up to a near tenth of a second, so that the daemon's messages show the timeout that the user has set.
func timeLeft(ctx context.Context) time.Duration {
	deadline, ok := ctx.Deadline()
	if !ok {
		return 0
	}
	left := time.Until(deadline)
	return max(left.Round(100*time.Millisecond), left.Round(time.Millisecond), time.Millisecond)
}

// exchangeInTime is exchange, but gives up when watch says so.
func (c Client) exchangeInTime(ctx context.Context, conn net.Conn, r api.Request) (api.Response, error) {
	answered, finish := context.WithCancel(context.WithoutCancel(ctx))
	gaveUp := make(chan error, 1)
	go func() {
		gaveUp <- c.watch(ctx, answered)
		_ = conn.Close() // which also cancels the request
	}()
	answer, err := exchange(conn, r)
	finish()
	reason := <-gaveUp
	switch {
	case err != nil && reason != nil:
		return answer, reason
	case errors.Is(err, errNotRunning) && ctx.Err() != nil: // there is no time to start another
		return answer, fmt.Errorf("the daemon has not answered: %w", context.Cause(ctx))
	}
	silent.Delete(c.Dir)
	return answer, err
}

// exchange sends a request and reads its answer.
// If the connection breaks, the error wraps errNotRunning, as every request may be repeated.
func exchange(conn net.Conn, r api.Request) (api.Response, error) {
	if err := json.NewEncoder(conn).Encode(r); err != nil {
		return api.Response{}, fmt.Errorf("%w: %w", errNotRunning, err)
	}
	var answer api.Response
	limited := &io.LimitedReader{R: conn, N: api.MaxMessage}
	err := json.NewDecoder(limited).Decode(&answer)
	_, broken := errors.AsType[*net.OpError](err)
	switch {
	case err == nil:
		return answer, nil
	case limited.N == 0:
		err = fmt.Errorf("it has more than %d bytes", api.MaxMessage)
	case broken || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return api.Response{}, fmt.Errorf("%w: %w", errNotRunning, err)
	}
	return api.Response{}, errcode.Wrap(errcode.Failed, fmt.Errorf("%w: %w", errProtocol, err),
		"The daemon may be of another release. Stop it, and run `srpinit daemon`. The disks stay.")
}
