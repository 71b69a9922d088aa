package ibsrp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/config"
)

// Tune sets the timers of our sessions for the paths that their disks have now. It follows every login and logout.
func (d Driver) Tune(ctx context.Context) error {
	unlock, err := d.lock(ctx, "timers")
	if err != nil {
		return err
	}
	defer unlock()
	sessions, err := d.Sessions()
	identities, paths := make([][]string, len(sessions)), make(map[string][]string)
	for i, s := range sessions {
		disks, _ := d.Disks(s)
		for _, disk := range disks {
			id := cmp.Or(disk.WWID, fmt.Sprint(s.IOCGUID, s.IDExt, disk.Number))
			identities[i] = append(identities[i], id)
			if path := s.Port.String() + s.Address(); !slices.Contains(paths[id], path) { // a second session on one cable is no second path
				paths[id] = append(paths[id], path)
			}
		}
	}
	for i, s := range sessions {
		if !s.Ours() {
			continue
		}
		// One disk that has no other path is reason enough to wait.
		several := len(identities[i]) > 0 && !slices.ContainsFunc(identities[i], func(id string) bool { return len(paths[id]) == 1 })
		if failure := d.setTimers(s, s.record.Timers.For(several)); failure != nil && d.exists(s) {
			err = errors.Join(err, fmt.Errorf("set the timers of %s: %w", s.Name, failure))
		}
	}
	return err
}

func (d Driver) setTimers(s Session, t config.Timers) error {
	const reconnect, fast, loss = "reconnect_delay", "fast_io_fail_tmo", "dev_loss_tmo"
	remote := d.remote(s)
	// The kernel checks all three at each write. With a reconnect delay and no loss timer, it takes any fast one.
	for _, step := range []struct {
		name  string
		value config.Timer
	}{{reconnect, max(t.ReconnectDelay, 1)}, {loss, config.TimerOff}, {fast, t.FastIOFail}, {loss, t.DevLoss}, {reconnect, t.ReconnectDelay}} {
		if remote.Text(reconnect) == t.ReconnectDelay.String() && remote.Text(fast) == t.FastIOFail.String() && remote.Text(loss) == t.DevLoss.String() {
			break
		}
		if err := remote.Write(step.name, step.value.String()); err != nil {
			return err
		}
	}
	return nil
}

// Retime changes those timers of a session of ours that t states. [Driver.Tune] applies them.
func (d Driver) Retime(s Session, t config.Timers) error {
	merged := s.record.Timers.With(t)
	if merged == s.record.Timers {
		return nil
	}
	s.record.Timers = merged
	return d.save(s)
}
