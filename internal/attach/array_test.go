package attach_test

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

// array is the embedded target on loopback, and a machine without adapters to reach it from.
type array struct {
	machine
	served  *target.Target
	address string
	guid    uint64
}

// serve gives the target disks of these block sizes, unless cfg has controllers.
func serve(t *testing.T, cfg target.Config, blockSizes ...int) *array {
	addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(t, err)
	endpoint, err := roce.Open(addr, roce.Config{})
	check.NoError(t, err)
	if cfg.Controllers == nil {
		cfg.Controllers = testbed.Controllers(disks(t, blockSizes...)...)
	}
	a := &array{machine{Kernel: &fakesys.Kernel{Tree: fakesys.Tree(t.TempDir())}}, target.Serve(endpoint, cfg), addr.String() + ":5555", rand.Uint64()}
	t.Cleanup(func() { check.NoError(t, a.served.Close()) })
	return a
}

func disks(t *testing.T, blockSizes ...int) (made []*target.Disk) {
	for _, size := range blockSizes {
		disk, _ := testbed.Disk(t, 1<<20, target.DiskOptions{BlockSize: size})
		made = append(made, disk)
	}
	return made
}

func parse(t *testing.T, text string) []config.Target {
	parsed, err := config.ParseTarget(text)
	check.NoError(t, err)
	return []config.Target{parsed}
}

// host has a GUID of its own, because claims on port IDs span all the tests that run on this machine.
func (a *array) host(t *testing.T, set ...string) *attach.Host {
	return a.machine.host(t, append(set, fmt.Sprintf("initiator_guid=%x", a.guid))...)
}

// open logs in with a session of srpinit's own.
func (a *array) open(t *testing.T, set ...string) (*user.Session, error) {
	sessions, failures := a.host(t, append(set, "login.backoff=1ms")...).User.Login(t.Context(), parse(t, a.address), resolve.Options{}, user.RecoveryOptions{})
	if len(sessions) == 0 {
		return nil, failures[0]
	}
	t.Cleanup(func() { check.NoError(t, sessions[0].Close()) })
	return sessions[0], nil
}
