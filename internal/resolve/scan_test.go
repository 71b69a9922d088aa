package resolve_test

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

type scanResult struct {
	targets  []ioc.Target
	failures []error
	took     time.Duration
}

// scanner starts shared scans on a machine with one port.
type scanner struct{ resolver *resolve.Resolver }

// start returns once the scan has to wait.
func (s scanner) start(ctx context.Context) <-chan scanResult {
	result := make(chan scanResult, 1)
	go func() {
		began := time.Now()
		targets, failures := s.resolver.SharedScan(ctx)
		result <- scanResult{targets, failures, time.Since(began)}
	}()
	synctest.Wait()
	return result
}

// withSilentPort runs test on a fabric where Left answers, and Other does not until silent is cleared.
func withSilentPort(t *testing.T, test func(t *testing.T, s scanner, silent *atomic.Bool)) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		var silent atomic.Bool
		silent.Store(true)
		m.SetFilter(func(from, _ mad.LID, _ *ib.MAD) bool { return from == fakehost.Other.LID && silent.Load() })
		test(t, scanner{m.Host(t, fakehost.OnePort).Resolver}, &silent)
	}, fakehost.Left, fakehost.Other)
}

func TestSharedScanOutlivesItsFirstCaller(t *testing.T) {
	withSilentPort(t, func(t *testing.T, s scanner, silent *atomic.Bool) {
		ctx, cancel := context.WithCancel(t.Context())
		first, second := s.start(ctx), s.start(t.Context())
		silent.Store(false)
		cancel()
		<-first
		got := <-second
		check.That(t, len(got.targets) == 2 && len(got.failures) == 0, "got %v, %v", got.targets, got.failures)
	})
}

func TestSharedScanLetsALaterCallerLeave(t *testing.T) {
	withSilentPort(t, func(t *testing.T, s scanner, _ *atomic.Bool) {
		ctx, cancel := context.WithCancel(t.Context())
		first, second := s.start(t.Context()), s.start(ctx)
		cancel()
		got := <-second
		<-first
		check.Equal(t, got.took, 0)
		check.ErrorIs(t, got.failures[0], context.Canceled)
	})
}

// The targets of one file have nearly the same deadline, and a silent port must cost none of them the others.
func TestSharedScanKeepsWhatADeadlineHasCutShort(t *testing.T) {
	withSilentPort(t, func(t *testing.T, s scanner, _ *atomic.Bool) {
		var results []<-chan scanResult
		for _, limit := range []int{500, 499, 501} {
			ctx, cancel := errcode.WithTimeout(t.Context(), time.Duration(limit)*time.Millisecond)
			defer cancel()
			results = append(results, s.start(ctx))
		}
		for _, result := range results {
			got := <-result
			check.That(t, len(got.targets) == 1 && len(got.failures) > 0, "got %v, %v", got.targets, got.failures)
		}
	})
}
