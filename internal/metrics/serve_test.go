//go:build !nometrics

package metrics

import (
	"context"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// prometheusTimeout is its default scrape_timeout.
const prometheusTimeout = 10 * time.Second

func TestASlowReadEndsInTimeForTheScrape(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := serveFrom(t, func(ctx context.Context) State {
			<-ctx.Done()
			return State{}
		})
		began := time.Now()
		wantSeries(t, s.scrape(State{}), "sessions_readable 0")
		check.That(t, time.Since(began) < prometheusTimeout, "it took %v", time.Since(began))
	})
}

func TestScrapesDoNotPileUpBehindAStuckRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var reads, refused atomic.Int32
		stuck := make(chan struct{})
		s := serveFrom(t, func(context.Context) State {
			reads.Add(1)
			<-stuck
			return State{}
		})
		var scrapers sync.WaitGroup
		for range 3 * maxScrapes {
			scrapers.Go(func() {
				status, _ := s.get()
				if status == http.StatusServiceUnavailable {
					refused.Add(1)
				}
			})
		}
		synctest.Wait()
		check.Equal(t, refused.Load(), 2*maxScrapes)
		time.Sleep(prometheusTimeout)
		check.Equal(t, refused.Load(), 3*maxScrapes)
		scrapers.Wait()
		close(stuck)
		synctest.Wait()
		check.Equal(t, reads.Load(), 1)
		wantSeries(t, s.scrape(State{}), "health 0")
	})
}

func TestAStuckReadDoesNotKeepTheServerFromStopping(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stuck := make(chan struct{})
		defer close(stuck)
		s := serveFrom(t, func(context.Context) State {
			<-stuck
			return State{}
		})
		status, _ := s.get()
		check.Equal(t, status, http.StatusServiceUnavailable)
		s.stop() // the simulation fails if it blocks
	})
}

func TestTheBootImageHasNoPrometheus(t *testing.T) {
	for tags, want := range map[string]bool{"": true, "nometrics": false} {
		out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-tags="+tags, "../../cmd/srpinit").Output()
		check.NoError(t, err)
		check.That(t, strings.Contains(string(out), "github.com/prometheus/") == want, "with the tags %q:\n%s", tags, out)
	}
}
