package config

import "github.com/srpinit/srpinit/internal/support/defaults"

// Verbs tunes userspace sessions on an RDMA adapter. Only a program with the build tag verbs has those.
type Verbs struct {
	// Disabled keeps userspace sessions off the adapters.
	Disabled bool
	// Memory is the data buffers of one channel, in bytes.
	Memory int
	// NoWindows does without memory windows, even where the adapter has them.
	NoWindows bool
}

func (v *Verbs) tunables() []tunable {
	return []tunable{
		boolean("verbs.enable", true, func(on bool) { v.Disabled = !on }),
		size("verbs.memory", &v.Memory, defaults.VerbsMemory, 256<<10, 1<<30),
		boolean("verbs.windows", true, func(on bool) { v.NoWindows = !on }),
	}
}
