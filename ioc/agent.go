package ioc

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
)

// Port is a local InfiniBand port as it is at one moment.
type Port struct {
	Name string
	// Err says why the port cannot be used. If it is set, the fields below do not count.
	Err error

	MADs  *mad.Engine
	LID   mad.LID
	GID   mad.GID
	SM    mad.Addr
	PKeys []mad.PKey
	// Reports says that MADs receives the SA's Reports, so that a watch may subscribe to traps.
	Reports bool
}

// Target is one SRP service, as one local port reaches it in one partition.
type Target struct {
	// Port is the local port's name.
	Port       string
	Addr       mad.Addr
	Controller Controller
	Service    Service
}

// ScanError is a failure that may have hidden some targets.
type ScanError struct {
	// Port is the local port's name.
	Port string
	// Addr is the remote port, as far as it is known. It is zero if the whole local port has failed.
	Addr mad.Addr
	Err  error
}

func (e *ScanError) Error() string {
	switch {
	case e.Addr == mad.Addr{}:
		return fmt.Sprintf("scan %s: %v", e.Port, e.Err)
	case e.Addr.GID == mad.GID{}:
		return fmt.Sprintf("scan %s: %v: %v", e.Port, e.Addr, e.Err)
	}
	return fmt.Sprintf("scan %s: port %v: %v", e.Port, e.Addr.GID, e.Err)
}

func (e *ScanError) Unwrap() error { return e.Err }

// Method is a way to learn from the SA which ports have device management.
type Method uint8

// The methods.
const (
	// MethodAuto is MethodMask if the SA offers it, and otherwise MethodNodes.
	MethodAuto Method = iota
	// MethodMask asks for all such ports at once.
	MethodMask
	// MethodNodes lists the nodes, and asks about each.
	MethodNodes
)

// AgentConfig tunes discovery. A zero field takes its default.
type AgentConfig struct {
	SA     sa.Config
	Method Method
	// Rescan is the time between a watch's full scans (1 min).
	Rescan time.Duration
}

// Agent discovers the SRP targets on InfiniBand subnets.
type Agent struct {
	ports func() []Port
	cfg   AgentConfig
}

// NewAgent returns an agent that calls ports whenever it needs their present state. The engines stay the caller's.
func NewAgent(ports func() []Port, cfg AgentConfig) *Agent { return &Agent{ports, cfg} }

// Scan returns the targets that the ports reach.
// It asks all ports in all partitions at once, so the silent ones together cost one timeout.
// Targets are in the order of the local ports, then of the SA's table, then of the partitions.
func (a *Agent) Scan(ctx context.Context) (targets []Target, failures []*ScanError) {
	ports := a.ports()
	byPort := fanout.Map(max(1, len(ports)), ports, func(p Port) []finding {
		var all []finding
		err := a.scanner(p).scan(ctx, func(f finding) { all = append(all, f) })
		slices.SortFunc(all, func(a, b finding) int { return a.order - b.order })
		if err != nil {
			all = append(all, finding{failures: []*ScanError{{Port: p.Name, Err: err}}})
		}
		return all
	})
	for _, findings := range byPort {
		for _, f := range findings {
			targets = append(targets, f.targets...)
			failures = append(failures, f.failures...)
		}
	}
	return targets, failures
}
