package simulation

import (
	"math/rand/v2"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/target"
)

const (
	// lifetime is longer than it takes to give a path up, or holding a packet back could do no harm.
	lifetime       = 6 * time.Second
	commandTimeout = 2 * time.Second
)

// scenario is what a set of schedules has in common.
type scenario struct {
	emulate target.Emulation
	// lunReset allows that as the barrier.
	lunReset bool
	// cluster has the host hold a reservation, beside a second host that may preempt it.
	cluster bool
	defects
}

// hasBarrier reports whether the host can make a write in doubt harmless.
func (sc scenario) hasBarrier() bool { return sc.emulate != target.SeparateTaskSets || sc.lunReset }

// defects break what safety rests on, to show that the simulation notices.
type defects struct {
	// target sees each command before the target does. It may change the IU, or answer and report that.
	target func(*command) (answered bool)
	// noWait tells the host that no packet is ever late.
	noWait bool
	// noDoubt tells a successor that the killed process had no write in flight.
	noDoubt bool
	// clone gives the other disk the same WWID.
	clone bool
	// blindRegistration registers each path that logs in.
	blindRegistration bool
}

// topology says how the paths relate.
type topology string

const (
	// sameIDs is separate ports that have the same port IDs, as Linux's target has.
	sameIDs topology = "same IDs"
	// ownIDs is separate ports with their own IDs, as two controllers have.
	ownIDs topology = "own IDs"
	// onePort makes the first two addresses one port, where plain logins evict each other.
	onePort topology = "one port"
)

// alua says who changes the access states.
type alua string

const (
	noALUA   alua = "none"
	implicit alua = "implicit"
	// explicit has one active port at a time. The target may put it on standby, but only the host activates one.
	explicit alua = "explicit"
)

// setup is what a seed chooses besides the work and the faults. Its fields are exported to be printed.
type setup struct {
	Paths    int
	Topology topology
	ALUA     alua
	// The target lacks these.
	NoMultichannel, NoFUA, NoWriteSame bool
	// LateStart has one path silent at the first login.
	LateStart bool

	Channels, QueueDepth, MaxTransfer int
	Policy                            disk.Policy
	Immediate, WriteThrough           bool
	// Limit, unless it is zero, makes I/O fail while a write may still be in doubt.
	Limit time.Duration
}

func newSetup(random *rand.Rand) setup {
	return setup{
		Paths:          pick(random, 1, 2, 2, 2, 2, 3, 3, 3),
		Topology:       pick(random, sameIDs, ownIDs, onePort),
		ALUA:           pick(random, noALUA, implicit, implicit, explicit),
		NoMultichannel: oneIn(random, 12), NoFUA: oneIn(random, 4), NoWriteSame: oneIn(random, 4),
		LateStart: oneIn(random, 4),
		Channels:  pick(random, 1, 1, 2, 3), QueueDepth: 1 + random.IntN(4),
		MaxTransfer: pick(random, 10<<10, 1<<20), // the first splits the largest transfers
		Policy:      pick(random, disk.LeastOutstanding, disk.LeastOutstanding, disk.LeastOutstanding, disk.Failover),
		Immediate:   !oneIn(random, 3), WriteThrough: oneIn(random, 6),
		Limit: pick(random, 0, 0, 0, time.Second),
	}
}

// portOf returns the index of a path's target port.
func (s setup) portOf(path int) int {
	if s.Topology == onePort && path == 1 {
		return 0
	}
	return path
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func oneIn(random *rand.Rand, n int) bool { return random.IntN(n) == 0 }

func upTo(random *rand.Rand, d time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(d)))
}
