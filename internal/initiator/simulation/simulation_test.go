package simulation

import (
	"flag"
	"sync/atomic"
	"testing"

	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

var (
	schedules   = flag.Uint64("schedules", 1000, "how many schedules the simulation runs, over all targets")
	firstSeed   = flag.Uint64("seed", 0, "the seed of each target's first")
	maxFailures = flag.Int("failures", 3, "after how many failures to leave a target")
	trace       = flag.Bool("calls", false, "add each call and each command to the story of a failure")
)

var (
	lio       = scenario{emulate: target.LIO}
	scst      = scenario{emulate: target.SCST}
	noBarrier = scenario{emulate: target.SeparateTaskSets}
)

func inCluster(sc scenario) scenario {
	sc.cluster = true
	return sc
}

func TestSimulation(t *testing.T) {
	for name, tc := range map[string]struct {
		scenario scenario
		percent  uint64
	}{
		"LIO":          {lio, 35},
		"SCST":         {scst, 25},
		"LUN_RESET":    {scenario{emulate: target.SeparateTaskSets, lunReset: true}, 10},
		"no_barrier":   {noBarrier, 5},
		"LIO_cluster":  {inCluster(lio), 15},
		"SCST_cluster": {inCluster(scst), 10},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n, failures := max(*schedules*tc.percent/100, 1), 0
			var c counts
			for seed := *firstSeed; seed < *firstSeed+n && failures < *maxFailures; seed++ {
				story, verdict := simulate(t, seed, tc.scenario, &c)
				if verdict != nil {
					failures++
					t.Errorf("%[4]s, seed %[1]d: %v\n%s\nAgain with: go test ./internal/initiator/simulation "+
						"-run 'Simulation$/^%[4]s$' -seed %[1]d -schedules 1 -count 20 -failfast -calls", seed, verdict, story, name)
				}
			}
			if failures == 0 {
				checkEffect(t, tc.scenario, n, &c)
			}
		})
	}
}

// checkEffect fails if n schedules have done little of what they are for.
func checkEffect(t *testing.T, sc scenario, n uint64, c *counts) {
	t.Helper()
	for _, effect := range []struct {
		name    string
		count   *atomic.Uint64
		applies bool
		// least is for 100 schedules.
		least uint64
	}{
		{"calls", &c.calls, true, 5000},
		{"writes on the first port", &c.writes[0], true, 1000},
		{"writes on the second port", &c.writes[1], true, 200},
		{"writes that outwaited a packet", &c.longWrites, true, 50},
		{"logins after the first", &c.reconnects, true, 200},
		{"task management requests", &c.aborts, true, 10},
		{"activations of a port", &c.activations, true, 2},
		{"takeovers", &c.takeovers, true, 20},
		{"calls that reached the limit", &c.timeouts, true, 20},
		{"unknown outcomes", &c.unknownOutcomes, true, 5},
		{"writes refused for lack of a barrier", &c.unfenced, !sc.hasBarrier(), 100},
		{"preemptions", &c.preemptions, sc.cluster, 20},
	} {
		if effect.applies {
			got := effect.count.Load()
			t.Logf("%d schedules had %d %s", n, got, effect.name)
			least := n * effect.least / 100
			byChance := n < 50 || least < 5 // so few can be missing from any range of seeds
			check.That(t, byChance || got >= least, "%d %s are too few", got, effect.name)
		}
	}
}
