package attach

import (
	"context"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// shutdownSteps is what a [Shutdown] does to the machine. Only unmount and sync may outlast the timeout.
type shutdownSteps interface {
	sessions(ctx context.Context) []backend.Attachment
	down(ctx context.Context, sessions []backend.Attachment) []backend.Attachment
	written(sessions []backend.Attachment) uint64
	unmount(sessions []backend.Attachment, refused map[string]bool)
	sync(ctx context.Context)
	logOut(ctx context.Context, sessions []backend.Attachment, force bool) (failures []error)
	giveUp(ctx context.Context, lost []backend.Attachment)
	warn(failures []error)
}

// finisher decides when [Shutdown.Finish] takes each step.
type finisher struct {
	steps          shutdownSteps
	timeout, grace time.Duration
	daemonLasts    bool

	outages outages
	// written is the last count of the writes, and writtenAt is when that last changed.
	written   uint64
	writtenAt time.Time
	// refusals is the failures of the last plain logout.
	refusals []error
}

func (f *finisher) run(limited context.Context) (failures []error) {
	ctx := context.WithoutCancel(limited) // a disk that stays would hold the shutdown up for ever
	began := time.Now()
	f.giveUpLost(ctx) // it starts a stopped daemon, which the unmounts need

	var helpers sync.WaitGroup
	defer helpers.Wait() // the forced logout ends an unmount that waits for a disk
	helping, stopHelpers := context.WithCancel(ctx)
	defer stopHelpers()
	helpers.Go(func() { f.keepUnmounting(helping) })
	if f.logOutWhile(ctx, func() bool { return limited.Err() == nil && (time.Since(began) < f.grace || f.writes()) }) {
		return nil
	}

	syncing, synced := context.WithCancel(helping)
	defer synced()
	helpers.Go(func() {
		defer synced()
		f.steps.sync(syncing)
	})
	began = time.Now()
	if f.logOutWhile(ctx, func() bool {
		return syncing.Err() == nil && (time.Since(began) < f.timeout || limited.Err() == nil && f.writes())
	}) {
		return nil
	}

	stopHelpers()
	f.steps.warn(f.refusals)
	left := f.steps.sessions(ctx)
	if f.daemonLasts {
		left = f.steps.down(ctx, left)
	}
	return f.steps.logOut(ctx, left, true)
}

func (f *finisher) keepUnmounting(ctx context.Context) {
	refused := make(map[string]bool)
	for ctx.Err() == nil {
		f.steps.unmount(f.steps.sessions(ctx), refused)
		ctxtime.Sleep(ctx, shutdownPoll)
	}
}

// logOutWhile repeats the plain logout for as long as goesOn says. It reports whether all sessions have gone.
func (f *finisher) logOutWhile(ctx context.Context, goesOn func() bool) (done bool) {
	for {
		f.refusals = f.steps.logOut(ctx, f.steps.sessions(ctx), false)
		f.giveUpLost(ctx)
		left := f.steps.sessions(ctx)
		if len(left) == 0 {
			return true
		}
		if written := f.steps.written(left); written != f.written {
			f.written, f.writtenAt = written, time.Now()
		}
		if !goesOn() {
			return false
		}
		ctxtime.Sleep(ctx, shutdownPoll)
	}
}

func (f *finisher) giveUpLost(ctx context.Context) {
	down := f.steps.down(ctx, f.steps.sessions(ctx))
	f.steps.giveUp(ctx, f.outages.lasting(down, f.timeout))
}

// writes reports whether a write has ended within the timeout.
func (f *finisher) writes() bool { return time.Since(f.writtenAt) < f.timeout }
