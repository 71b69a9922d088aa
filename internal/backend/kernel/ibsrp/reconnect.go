package ibsrp

import (
	"context"
	"errors"

	"github.com/srpinit/srpinit/config"
)

// steadyRetries is how many reconnects the kernel tries at the stated pace. After that,
// each pause is one reconnect_delay longer than the last, up to a hundred of them.
const steadyRetries = 11

// Hasten has the kernel try to reconnect a session of ours in a second, if its pauses have grown.
func (d Driver) Hasten(ctx context.Context, s Session) error {
	if !s.Ours() || !s.lost || s.Retries <= steadyRetries {
		return nil
	}
	lock, err := d.lock(ctx, recordsLock)
	if err != nil {
		return err
	}
	defer lock.Close()
	s.record, err = d.load(s)
	if s.record == nil {
		return err
	}
	if s.record.Hastened == s.Retries { // a second attempt behind a running one would end its connection
		return nil
	}
	s.record.Hastened = s.Retries
	t, err := d.Timers(s)
	if err != nil || t.ReconnectDelay == config.TimerOff ||
		t.FastIOFail == config.TimerOff && t.DevLoss == config.TimerOff {
		return err // the kernel would not take the first step
	}
	s.record.adoptChanges(t)
	s.record.Applied = nil // if this process dies halfway, the next sets the timers again
	_ = d.save(s)          // a full /run must not keep the path down
	// Turning it on schedules an attempt, and changing it then does not move that.
	remote := d.remote(s)
	for _, delay := range []config.Timer{config.TimerOff, 1, t.ReconnectDelay} {
		err = errors.Join(err, remote.Write(reconnectDelay, delay.String()))
	}
	if err == nil {
		s.record.Applied = &t
		_ = d.save(s)
	}
	return err
}

// AnyLost reports whether the kernel is reconnecting any session. It reads far less than [Driver.Sessions].
func (d Driver) AnyLost() bool {
	remotes := d.class("srp_remote_ports")
	for _, name := range remotes.List("", "port-*") {
		if remotes.Text(name+"/state") != Running {
			return true
		}
	}
	return false
}
