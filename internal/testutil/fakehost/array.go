package fakehost

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
)

// Array is the embedded target on loopback, and a machine without adapters to reach it from.
type Array struct {
	Machine
	served  *target.Target
	Address string
	guid    uint64
}

// Serve starts the target, with disks of these block sizes unless cfg has controllers.
func Serve(t *testing.T, cfg target.Config, blockSizes ...int) *Array {
	addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(t, err)
	endpoint, err := roce.Open(addr, roce.Config{})
	check.NoError(t, err)
	if cfg.Controllers == nil {
		cfg.Controllers = testbed.Controllers(Disks(t, blockSizes...)...)
	}
	a := &Array{
		Machine{Kernel: &fakesys.Kernel{Tree: fakesys.Tree(t.TempDir())}},
		target.Serve(endpoint, cfg),
		addr.String() + ":5555", rand.Uint64(),
	}
	t.Cleanup(func() { check.NoError(t, a.served.Close()) })
	return a
}

// Disks returns a disk of 1 MiB for each block size.
func Disks(t *testing.T, blockSizes ...int) (made []*target.Disk) {
	for _, size := range blockSizes {
		disk, _ := testbed.Disk(t, 1<<20, target.DiskOptions{BlockSize: size})
		made = append(made, disk)
	}
	return made
}

// Parse returns the one target that text names.
func Parse(t *testing.T, text string) []config.Target {
	parsed, err := config.ParseTarget(text)
	check.NoError(t, err)
	return []config.Target{parsed}
}

// Host returns a host with a GUID of its own, because claims on port IDs span all the tests on this machine.
func (a *Array) Host(t *testing.T, set ...string) *attach.Host {
	return a.Machine.Host(t, append(set, fmt.Sprintf("initiator_guid=%x", a.guid))...)
}

// Open logs in with a session of srpinit's own.
func (a *Array) Open(t *testing.T, set ...string) (*user.Session, error) {
	sessions, failures := a.Host(t, append(set, "login.backoff=1ms")...).User.Login(t.Context(), Parse(t, a.Address),
		resolve.Options{}, user.RecoveryOptions{})
	if len(sessions) == 0 {
		return nil, failures[0]
	}
	t.Cleanup(func() { check.NoError(t, sessions[0].Close()) })
	return sessions[0], nil
}
