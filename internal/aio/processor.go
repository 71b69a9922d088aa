package aio

import (
	"runtime"
	"sync"
)

// spare counts the processors that have been added to the runtime, and those of them that busy drivers have.
var spare struct {
	sync.Mutex
	added, claimed int
}

// addProcessor raises GOMAXPROCS by one, as a driver keeps a processor while it waits. It does so for four drivers.
// Further ones share, which makes other goroutines wait for the monitor only if all drivers are busy.
// From then on, the runtime no longer follows changes of the cgroup's limit.
func addProcessor() {
	const most = 4
	spare.Lock()
	defer spare.Unlock()
	if spare.added < most {
		spare.added++
		runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 1)
	}
}

// claimProcessor reports whether the caller may sleep without telling the runtime, until it calls releaseProcessor.
// Other goroutines still have as many processors as they had without drivers.
func claimProcessor() bool {
	spare.Lock()
	defer spare.Unlock()
	if spare.claimed == spare.added {
		return false
	}
	spare.claimed++
	return true
}

func releaseProcessor() {
	spare.Lock()
	defer spare.Unlock()
	spare.claimed--
}
