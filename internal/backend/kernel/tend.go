package kernel

import (
	"context"
	"time"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/linux/hotplug"
	"github.com/srpinit/srpinit/internal/localport"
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

// Tend looks after the kernel's sessions of ours until ctx ends. It keeps their timers fit
// for their disks' maps, and keeps the kernel from pausing ever longer between reconnects.
func (b *Backend) Tend(ctx context.Context) {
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
		outages = b.hastenDue(ctx, outages)
		tick := calmTick
		if len(outages) > 0 {
			tick = outageTick
		}
		select {
		case <-time.After(tick):
		case <-ctx.Done():
			return
		}
	}
}

// hastenDue returns the present outages, by the names of their sessions.
func (b *Backend) hastenDue(ctx context.Context, before map[string]outage) map[string]outage {
	if !b.driver.AnyLost() {
		return nil
	}
	outages := make(map[string]outage)
	sessions, _ := b.driver.Sessions() // what cannot be read keeps the kernel's own pace
	for _, s := range sessions {
		if !s.Ours() || !s.Lost() || !b.ports.Allows(localport.ID(s.Port)) {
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
