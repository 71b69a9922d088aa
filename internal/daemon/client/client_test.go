package client

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// listenAsDaemon returns the control socket of a new directory, and a client of it.
func listenAsDaemon(t *testing.T) (net.Listener, Client) {
	path, err := os.MkdirTemp("", "client") //nolint:usetesting // a test's name can make a socket's path too long
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, os.RemoveAll(path)) })
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", rundir.Dir(path).Socket())
	check.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener, Client{Dir: rundir.Dir(path), Log: io.Discard, Supervised: true}
}

// fakeDaemon returns a client of a daemon that sends the text that answer returns, and hangs up.
func fakeDaemon(t *testing.T, answer func(api.Request) string) Client {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	listener, c := listenAsDaemon(t)
	serve := func(conn net.Conn) {
		defer conn.Close()
		var r api.Request
		if err := json.NewDecoder(conn).Decode(&r); err == nil {
			_, _ = io.WriteString(conn, answer(r))
		}
	}
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { serve(conn) })
		}
	})
	return c
}

// calls has each method of a client, reduced to the error that its caller gets to see.
var calls = map[string]func(context.Context, Client) error{
	"Attach": func(ctx context.Context, c Client) error {
		_, failures := c.Attach(ctx, nil, resolve.Options{}, backend.AttachOptions{Frontend: backend.Socket})
		return errors.Join(failures...)
	},
	"Attached": func(ctx context.Context, c Client) error {
		_, err := c.List(ctx)
		return err
	},
	"Discover": func(ctx context.Context, c Client) (err error) {
		for _, unit := range c.Discover(ctx, []string{"127.0.0.1"}) {
			err = errors.Join(err, unit.Err)
		}
		return err
	},
	"Plan": func(ctx context.Context, c Client) error {
		_, failures, _ := c.Plan(ctx, nil, resolve.Options{})
		return errors.Join(failures...)
	},
	"Probe": func(ctx context.Context, c Client) error {
		found, _ := c.Probe(ctx, backend.Path{})
		return found.Err
	},
	"Settle": func(ctx context.Context, c Client) error {
		_, err := c.Settle(ctx, "srp0")
		return err
	},
	"Logout": func(ctx context.Context, c Client) error { return c.Logout(ctx, "srp0", false) },
	"Rescan": func(ctx context.Context, c Client) error {
		_, err := c.Rescan(ctx, "srp0", nil)
		return err
	},
}

func TestAnUnreadableAnswerIsAProtocolError(t *testing.T) {
	for _, answer := range []string{"SSH-2.0\n", `{"Attachments":7}`, `{"Units":[{"Peer":"nowhere"}]}`} {
		c := fakeDaemon(t, func(api.Request) string { return answer })
		for name, call := range calls {
			t.Run(name, func(t *testing.T) { check.ErrorHas(t, call(t.Context(), c), "cannot read the daemon's answer") })
		}
	}
}

func TestAnOversizeAnswerIsAProtocolError(t *testing.T) {
	c := fakeDaemon(t, func(api.Request) string { return `{"Log":["` + strings.Repeat("x", api.MaxMessage) + `"]}` })
	_, err := c.List(t.Context())
	check.ErrorHas(t, err, "cannot read the daemon's answer")
}

func TestADaemonThatDiesWhileItAnswersIsNotRunning(t *testing.T) {
	for _, answer := range []string{"", `{"Attachments":[`} {
		_, err := fakeDaemon(t, func(api.Request) string { return answer }).List(t.Context())
		check.NoError(t, err)
	}
}

// A frozen daemon's socket still takes connections and requests, as the kernel does that.
func TestEveryCallKeepsItsDeadlineWithAFrozenDaemon(t *testing.T) {
	var callers sync.WaitGroup
	defer callers.Wait()
	for name, call := range calls {
		_, c := listenAsDaemon(t)
		callers.Go(func() {
			t.Run(name, func(t *testing.T) {
				ctx, cancel := errcode.WithTimeout(t.Context(), pingLimit)
				defer cancel()
				began := time.Now()
				wantNoAnswer(t, call(ctx, c))
				check.That(t, time.Since(began) < grace/2, "it took %v", time.Since(began))
			})
		})
	}
}

func wantNoAnswer(t *testing.T, err error) {
	t.Helper()
	check.ErrorHas(t, err, "the daemon does not answer")
	code, hint := errcode.Classify(err)
	check.Equal(t, code, errcode.TimedOut)
	check.That(t, strings.Contains(hint, "kill -CONT"), "got the next step %q", hint)
}

// A command makes further calls after its deadline, and they must not add up.
func TestOnlyTheFirstCallWaitsForAFrozenDaemon(t *testing.T) {
	_, c := listenAsDaemon(t)
	ctx, cancel := errcode.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, err := c.List(ctx)
	wantNoAnswer(t, err)

	ctx, cancel = errcode.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	_, err = c.List(ctx)
	wantNoAnswer(t, err)
	check.NoError(t, ctx.Err())
}

func TestAnOldSilenceIsForgotten(t *testing.T) {
	_, c := listenAsDaemon(t)
	silent.Store(c.Dir, time.Now().Add(-silenceMemory))
	ctx, cancel := errcode.WithTimeout(t.Context(), pingLimit)
	defer cancel()
	_, err := c.List(ctx)
	wantNoAnswer(t, err)
	check.That(t, c.wasJustSilent(), "the daemon did not get the full time for its ping")
}

// The daemon knows best what it was waiting for, such as a target.
func TestALiveDaemonMayExplainATimeout(t *testing.T) {
	ctx, cancel := errcode.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	pinged := make(chan struct{}, 64)
	c := fakeDaemon(t, func(r api.Request) string {
		if r.Operation == api.OpAttached {
			pinged <- struct{}{}
			return "{}"
		}
		for range 2 {
			select {
			case <-pinged:
			case <-t.Context().Done():
			}
		}
		return `{"Failures":[{"Text":"the target is silent","Kind":5}]}`
	})
	check.ErrorHas(t, calls["Attach"](ctx, c), "the target is silent")
}

func TestACancelledCallEndsAtOnce(t *testing.T) {
	_, c := listenAsDaemon(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := c.List(ctx)
	check.ErrorIs(t, err, context.Canceled)
}
