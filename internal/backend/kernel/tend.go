package kernel

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/linux/hotplug"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// Our choices.
const (
	// calmTick is how often Tend looks while all paths are up, and outageTick while one is down.
	calmTick   = 10 * time.Second
	outageTick = time.Second
	// tuneTime bounds how late a use of a path is seen that the kernel does not announce.
	tuneTime = 5 * time.Minute
	// After eagerRetries of one outage, a path is tried only every slowPause times its reconnect delay.
	eagerRetries = 240
	slowPause    = 12
)

// outage is a lost session, as Tend last saw it.
type outage struct {
	retries  uint64
	since    time.Time // the last attempt was seen to fail
	portDown bool
	hastened bool
}

// Tend looks after the kernel's sessions until ctx ends. For ours, it keeps the timers fit for the disks' maps,
// and keeps the kernel from pausing ever longer between reconnects. For the adopted ones too, it follows the changes
// of their LUNs, and logs the loss and the return of their paths.
func (b *Backend) Tend(ctx context.Context) {
	paths := &pathLog{Backend: b}
	defer paths.close()
	var watcher sync.WaitGroup
	defer watcher.Wait()
	luns := &lunWatch{Backend: b, paths: paths}
	watcher.Go(func() { luns.run(ctx) })
	logged := make(chan struct{}, 1) // an outage may be shorter than calmTick
	watcher.Go(func() { b.driver.Follow(ctx, logged) })
	changes := hotplug.New(b.driver.Root)
	defer changes.Close()
	var tuned time.Time
	var outages map[string]outage
	for {
		if (changes.Changed() || time.Since(tuned) > tuneTime) && b.driver.HasRecords() {
			tuned = time.Now()
			if err := b.driver.Tune(ctx); err != nil && ctx.Err() == nil {
				b.log.Warn().Err(err).Msg("cannot adjust the kernel's timers to the disks' multipath state")
			}
		}
		if b.driver.AnyLost() || paths.hasLost() || len(outages) > 0 {
			sessions := b.tended()
			paths.seen(sessions)
			outages = b.hastenDue(ctx, sessions, outages)
		}
		tick := calmTick
		if len(outages) > 0 {
			tick = outageTick
		}
		select {
		case <-time.After(tick):
		case <-logged:
			ctxtime.Sleep(ctx, outageTick) // the session's state changes after the message
		case <-ctx.Done():
			return
		}
	}
}

// tended returns the sessions to look after. Those that cannot be read are left to the kernel.
func (b *Backend) tended() []ibsrp.Session {
	sessions, _ := b.driver.Sessions()
	return slices.DeleteFunc(sessions, func(s ibsrp.Session) bool {
		return !s.Tended() || !b.ports.Allows(localport.ID(s.Port))
	})
}

// hastenDue returns the present outages, by the names of their sessions.
func (b *Backend) hastenDue(ctx context.Context, sessions []ibsrp.Session, before map[string]outage) map[string]outage {
	outages := make(map[string]outage)
	for _, s := range sessions {
		if !s.Ours() || !s.Lost() {
			continue
		}
		o, known := before[s.Name]
		if !known || o.retries != s.Retries {
			o.retries, o.since, o.hastened = s.Retries, time.Now(), false
		}
		wasDown := o.portDown
		o.portDown = b.driver.PortIsDown(s.Port)
		linkUp := wasDown && !o.portDown
		if !o.hastened && (linkUp || time.Since(o.since) >= b.pauseOf(s)) {
			o.hastened = true
			if err := b.driver.Hasten(ctx, s); err != nil {
				b.log.Debug().Err(err).Str("path", s.Name).Msg("cannot make the kernel reconnect early")
			}
		}
		outages[s.Name] = o
	}
	return outages
}

// pauseOf allows for the time that it takes to see a failure, and to start the next attempt.
func (b *Backend) pauseOf(s ibsrp.Session) time.Duration {
	delay := time.Duration(s.StatedTimers().For(false).ReconnectDelay) * time.Second
	if s.Retries > eagerRetries {
		delay *= slowPause
	}
	return delay - 2*outageTick
}
