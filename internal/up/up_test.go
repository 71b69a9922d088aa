package up

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/volume"
	"github.com/srpinit/srpinit/mad"
)

// mountOf names a controller's disk. That is blank, so a mount that gets as far as it fails with ErrNoFileSystem.
func (n *node) mountOf(controller string) string {
	return fmt.Sprintf("mounts: [{source: WWID=eui.%016s, path: %s/mnt}]\n", controller, n.Tree)
}

func TestUpScansAgainForAMissingDisk(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		var late sync.WaitGroup
		defer late.Wait()
		late.Go(func() {
			time.Sleep(30 * time.Second)
			n.Serve(t, second)
		})
		_, err := n.try(n.machine("allow: [{ioc_guid: a00}, {ioc_guid: b00}]\n" + n.mountOf("b00")))
		check.ErrorIs(t, err, volume.ErrNoFileSystem)
		n.wantSessions(0xa00, 0xb00)
	}, first, third)
}

func TestASilentTargetLeavesTimeToMount(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		n.up(onlyFirst)
		n.Refuse = func(ctx context.Context, _ string) ([]string, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		_, err := n.try(n.machineOf("other.yaml",
			"timeout: 30s\nkernel.login_timeout: 1h\ntargets: [{address: 0000000000000b00, optional: true}]\n"+n.mountOf("a00")))
		check.ErrorIs(t, err, volume.ErrNoFileSystem)
	}, first, second, third)
}

func TestADeniedTargetFailsUnlessOptional(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		const deny = "deny: [{ioc_guid: a00}]\n"
		m, began := n.machine(deny+onlyFirst+n.mountOf("a00")), time.Now()
		m.Patient = true
		n.wantFailure(m, errcode.NotFound, "denies it")
		check.That(t, time.Since(began) < m.Config.Timeout/2, "it has waited for %v", time.Since(began))
		m = n.machine(deny + "targets: [{address: 0000000000000a00, optional: true}]")
		plan, _ := m.Plan(t.Context())
		steps, err := n.try(m)
		check.That(t, err == nil && steps[0].Action == Skip && plan[0].Action == Skip, "got %+v, %+v, %v", plan, steps, err)
	}, first, second, third)
}

func TestTheRootIsShownAsSkipped(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		m := n.machine("mounts: [{source: LABEL=root, path: /}]")
		plan, _ := m.Plan(t.Context())
		steps, err := n.try(m)
		check.That(t, err == nil && len(steps) == 1 && steps[0].Action == Skip && len(plan) == 1 && plan[0].Action == Skip,
			"got %+v, %+v, %v", plan, steps, err)
	})
}

func TestARepeatedPruneLeavesTheChildrenAlone(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		m := n.machine("mounts: [{source: LABEL=child, path: /absent/child}]")
		for thorough, want := range map[bool]string{true: "/absent/child /absent ", false: "/absent "} {
			check.NoError(t, m.look(t.Context(), func(s *survey) error {
				s.dry, s.table = true, volume.Table{"/absent": "/dev/sda", "/absent/child": "/dev/sdb"}
				s.record.Mounts = map[string]mountRecord{
					"/absent":       {Source: "LABEL=parent", Device: "/dev/sda"},
					"/absent/child": {Source: "LABEL=child", Device: "/dev/sdb"},
				}
				var got string
				for _, step := range s.prune(t.Context(), thorough) {
					got += step.Name + " "
				}
				check.Equal(t, got, want)
				return nil
			}))
		}
	})
}

func TestOneEntryCanBeAppliedByItself(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		m := n.machine("targets: [{name: a, address: 0000000000000a00}, {name: b, address: 0000000000000b00}]")
		for i, e := range m.Config.Targets {
			m.Desired = Desired{Name: e.Name, Targets: []config.Entry{e}}
			_, err := n.try(m)
			check.NoError(t, err)
			n.wantSessions([]mad.GUID{first.IOC, second.IOC}[:i+1]...)
		}
		_, err := m.Down(t.Context(), false, false)
		check.NoError(t, err)
		n.wantSessions(first.IOC)
	}, first, second)
}
