package boot

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/advice"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/internal/volume"
	"github.com/srpinit/srpinit/internal/wire"
)

// Boot carries a plan out. Each of its steps may be repeated.
type Boot struct {
	*Plan
	// Reconciler gets the plan's targets and mounts.
	Reconciler *up.Reconciler
	Log        zerolog.Logger
	// Coldplug says that nothing else loads the adapters' modules.
	Coldplug bool

	mu         sync.Mutex
	interfaces []configured
	leased     bool

	// linking is held while interfaces are renamed, made or switched on. It guards the rest.
	linking sync.Mutex
	// built is the names of the interfaces that have been made, and warned the warnings so far.
	built, warned []string
}

// Attach waits for the network, the targets and the mounts, until ctx ends.
// There are no steps if it has not come as far as a login.
func (b *Boot) Attach(ctx context.Context) ([]up.Step, error) {
	// What is sure to be needed loads meanwhile. Whoever needs it reports a failure.
	var drivers, fileSystem sync.WaitGroup
	defer drivers.Wait()
	defer fileSystem.Wait()
	if len(b.RXE) > 0 {
		drivers.Go(func() {
			_ = kmod.Load(ctx, "ib_srp")
			_ = kmod.Load(ctx, "sd_mod")
		})
	}
	if b.Root.Type != "" {
		fileSystem.Go(func() {
			if b.Coldplug && !b.LoginOnly { // so the machine has no other work
				yieldThread()
			}
			_ = volume.Need(ctx, b.Root.Type)
		})
	}
	if b.Coldplug {
		for _, err := range kmod.Coldplug(ctx) {
			b.Log.Warn().Err(err).Msg("an adapter has no driver")
		}
	}
	if b.LoginOnly {
		b.loadRDMADrivers(ctx)
	}
	b.Reconciler.Desired.Targets = b.Entries() // for doctor
	stop, err := b.network(ctx)
	defer stop()
	if err != nil {
		return nil, err
	}
	for i, name := range b.RXE {
		if err := b.await(ctx, func() error { return b.addRXE(ctx, name, i) }); err != nil {
			return nil, err
		}
	}
	b.mu.Lock()
	b.Reconciler.Desired.Targets = b.Entries()
	b.Reconciler.Desired.Mounts = b.Mounts()
	b.Reconciler.Patient = true
	b.mu.Unlock()
	drivers.Wait() // a login would take one that is half loaded for ready
	steps, err := b.Reconciler.Up(ctx)
	if err == nil {
		err = b.Reconciler.Verdict(steps)
	}
	return steps, err
}

// await repeats try until it works, and says what it waits for when that changes.
func (b *Boot) await(ctx context.Context, try func() error) error {
	const quiet, longest = time.Second, 2 * time.Second
	var said string
	for began := time.Now(); ; {
		err := try()
		if err == nil || ctx.Err() != nil {
			return err
		}
		if time.Since(began) > quiet && err.Error() != said {
			said = err.Error()
			b.Log.Warn().Msg(wire.Line("waiting: " + said + ". " + advice.Command{}.Fit(errcode.Hint(err))))
		}
		pause := min(10*time.Millisecond+time.Since(began)/8, longest)
		select {
		case <-time.After(pause/2 + rand.N(pause)):
		case <-ctx.Done():
			return err
		}
	}
}
