//go:build lab

package ib

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/localport/simport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// simDevice puts a simulated port in the place of a umad device.
type simDevice struct{ *simport.Port }

func (simDevice) Claim(mad.Class, uint8, ...mad.Method) error { return nil }
func (simDevice) SetPKeys([]mad.PKey)                         {}

// host has ib_srp in a tree of files, and its port mlx5_0:1 at LID 2 of the lab.
func (l *lab) host(pkeys []string, set ...string) (*attach.Host, *fakesys.Kernel) {
	kernel := &fakesys.Kernel{Tree: fakesys.Tree(l.t.TempDir())}
	check.NoError(l.t, kernel.AddPort(ibsrp.Port{Device: "mlx5_0", Number: 1}, 2, simport.GID(2), pkeys...))
	port, err := simport.Open(l.subnet(), 2)
	check.NoError(l.t, err)
	cfg, err := config.Load(config.Sources{Set: set})
	check.NoError(l.t, err)
	h, err := attach.NewHost(cfg, attach.Env{
		Driver: kernel.Driver(), Log: zerolog.Nop(),
		OpenPort: func(umad.Info, mad.GID) (localport.Device, error) { return simDevice{port}, nil },
	})
	check.NoError(l.t, err)
	return h, kernel
}

// This lab has no kernel, so this goes as far as the write.
func TestAddTargetLinesEqualSrpDaemons(t *testing.T) {
	l := start(t, "-t 8 -v")
	var want []string
	var targets []config.Target
	for line := range strings.FieldsSeq(strings.ToLower(l.tool("srp_daemon", "-o", "-n", "-c").stdout)) {
		parsed, err := config.ParseTarget(line)
		check.NoError(t, err)
		want = append(want, "srp-mlx5_0-1 "+line)
		targets = append(targets, config.Target{Form: config.FormIOCGUID, IOCGUID: parsed.IOCGUID})
	}
	h, kernel := l.host(nil, "initiator_ext=target-guid")
	defer h.Close()
	attached, failures := h.Attach(t.Context(), targets, resolve.Options{}, backend.AttachOptions{Frontend: backend.Auto})
	check.That(t, len(want) > 8 && len(attached) == len(want) && len(failures) == 0,
		"attached %d of %d: %v", len(attached), len(want), failures)
	check.DeepEqual(t, slices.Sorted(slices.Values(kernel.Lines())), slices.Sorted(slices.Values(want)))
}

func TestPartitions(t *testing.T) {
	guid := func(lid mad.LID) string { return "0x" + simport.GID(lid).GUID().String() }
	file := filepath.Join(t.TempDir(), "partitions.conf")
	check.NoError(t, os.WriteFile(file, fmt.Appendf(nil,
		"Default=0x7fff: ALL=full;\nours=0x1: %s=full, %s=limited;\nboth_limited=0x2: %[1]s=limited, %[3]s=limited;\n",
		guid(2), guid(4), guid(3)), 0o600))
	for _, targets := range []int{3, 70} { // so many get their paths from tables
		t.Run(fmt.Sprint(targets), func(t *testing.T) {
			l := start(t, fmt.Sprint("-t ", targets), "OPENSM_ARGS=-P "+file)
			h, _ := l.host([]string{"pkeys/1 0x8001", "pkeys/2 0x0002"})
			defer h.Close()
			found, failures := h.Resolver.Scan(t.Context())
			check.That(t, len(failures) == 0 && len(found) == targets+1, "got %d targets and %v", len(found), failures)
			found = slices.DeleteFunc(found, func(t ioc.Target) bool { return t.Addr.PKey == 0xffff })
			check.Equal(t, found[0].Addr, mad.Addr{LID: 4, GID: simport.GID(4), PKey: 0x8001})
		})
	}
}
