package up

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// further is a second port of first's controller.
var further = fakefabric.Node{LID: 6, GUID: 0x66, IOC: first.IOC}

const named = "targets: [{name: t, address: 0000000000000a00}]\n"

// array is a node with two paths to one target.
type array struct {
	*node
	// list sets the target's ports that the subnet manager knows.
	list func(...fakefabric.Node)
}

func onTwoPaths(t *testing.T, test func(*testing.T, array)) {
	synctest.Test(t, func(t *testing.T) {
		n := &node{Kernel: &fakesys.Kernel{Tree: fakesys.Tree(t.TempDir())}, t: t, nextLID: 100}
		sm := n.SA(t, 1, first, further)
		n.Serve(t, first)
		n.Serve(t, further)
		n.setPort()
		defer func() { t.Log(n.log.String()) }()
		test(t, array{n, sm.SetNodes})
	})
}

// lose ends the session to a target port behind srpinit's back.
func (n *node) lose(port fakefabric.Node) {
	n.t.Helper()
	check.NoError(n.t, n.machineOf("unused.yaml", "").withHost(func(h *attach.Host) error {
		all, err := h.Attached(n.t.Context())
		i := slices.IndexFunc(all, func(a backend.Attachment) bool { return a.Address == port.GID().String() })
		check.That(n.t, i >= 0, "there is no session to %v", port.GID())
		lost := all[i]
		return errors.Join(err, n.Store(n.t.Context(),
			fmt.Sprintf("%s/sys/class/srp_remote_ports/port-%s:1/delete", n.Tree, lost.Name[len("host"):]), "1"))
	}))
}

// wantHealth checks the level and the causes of m's diagnosis, and each target's running and wanted paths.
func (n *node) wantHealth(m *Reconciler, want string) {
	n.t.Helper()
	report, _ := m.Health(n.t.Context())
	got := []string{report.Level.String()}
	for _, f := range report.Findings {
		got = append(got, string(f.Cause))
	}
	for _, t := range report.Targets {
		got = append(got, fmt.Sprintf("%d/%d", t.Running, t.Wanted))
	}
	check.Equal(n.t, strings.Join(got, " "), want)
}

// withoutFile returns what status has on a machine without a config file.
func (n *node) withoutFile() *Reconciler { return n.machineOf("absent.yaml", "") }

func TestALostPathIsRememberedUntilItIsForgotten(t *testing.T) {
	for name, file := range map[string]string{"named": named, "by rules": "allow: [{ioc_guid: a00}]"} {
		t.Run(name, func(t *testing.T) {
			onTwoPaths(t, func(t *testing.T, n array) {
				n.up(file)
				n.wantHealth(n.machine(file), "ok 2/2")
				n.lose(further)
				n.list(first)
				n.wantHealth(n.machine(file), "degraded path_lost 1/2")
				n.wantHealth(n.withoutFile(), "degraded path_lost 1/2")

				began := time.Now()
				steps, err := n.try(n.machine(file))
				check.NoError(t, err)
				check.That(t, time.Since(began) < 5*time.Second, "it has waited for %v", time.Since(began))
				check.Equal(t, outline(n.machine(file), steps), "keep(degraded)")
				check.Equal(t, n.logged("degraded: "), 1)
				report, _ := n.withoutFile().Health(t.Context())
				lost := report.Targets[0].Paths[1]
				check.Equal(t, lost.LocalPort+" "+lost.TargetPort, "mlx5_0:1 "+further.GID().String())

				strict := n.machine(file)
				strict.RequireAll = true
				n.wantFailure(strict, errcode.Partial, further.GID().String())
				strict.ForgetLost = true
				_, err = n.try(strict)
				check.NoError(t, err)
				n.wantHealth(n.withoutFile(), "ok 1/1")
			})
		})
	}
}

func TestOnlyTheFileInUseCountsWhatIsNotUp(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		m := n.machine(named)
		n.wantHealth(m, "failed not_attached 0/1")
		n.up(named)
		n.lose(first)
		n.lose(further)
		n.wantHealth(n.withoutFile(), "failed not_attached 0/2")
		_, err := m.Down(t.Context(), false, false)
		check.NoError(t, err)
		n.wantHealth(n.withoutFile(), "ok")
		n.wantHealth(m, "failed not_attached 0/1")
	})
}

func TestAnotherUserSeesWhatRootHasLost(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		n.up(named)
		n.lose(further)
		m := n.machine(named)
		m.RunDir, m.RootRunDir = t.TempDir(), m.RunDir
		n.wantHealth(m, "degraded path_lost 1/2")
	})
}

func TestTwoFilesCountASharedPathOnce(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		n.up(named)
		_, err := n.try(n.machineOf("other.yaml", "targets: [{name: other, address: 0000000000000a00}]"))
		check.NoError(t, err)
		n.lose(further)
		n.wantHealth(n.machine(named), "degraded path_lost 1/2")
	})
}

func TestARootsPathThatNeverCameIsNotHidden(t *testing.T) {
	const (
		present = "'id_ext=a01,ioc_guid=a00,pkey=ffff,service_id=a02,dgid=fe80::33'"
		absent  = "'id_ext=a01,ioc_guid=a00,pkey=ffff,service_id=a02,dgid=fe80::99'"
		system  = "targets: [{name: t, address: " + present + "}]"
	)
	for want, root := range map[string]string{
		"degraded path_lost 1/2":      "[{name: r, address: [" + present + ", " + absent + "]}]",
		"failed not_attached 1/1 0/1": "[{name: r, address: " + present + "}, {name: z, address: " + absent + "}]",
	} {
		onFabric(t, func(_ *testing.T, n *node) {
			n.Refuse = func(_ context.Context, line string) ([]string, error) {
				if strings.Contains(line, "0099,") {
					return nil, syscall.EHOSTUNREACH
				}
				return nil, nil
			}
			boot := n.machineOf("image.yaml", "targets: "+root)
			boot.Patient, boot.Desired.Name = true, filepath.Join(boot.RunDir, RootState)
			_, _ = n.try(boot) // the machine may boot all the same
			n.wantHealth(n.withoutFile(), want)
			n.up(system)
			n.wantHealth(n.machine(system), want)
		}, first, second, third)
	}
}

func TestEveryAdapterHasGone(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		const rules = "allow: all"
		n.up(rules)
		n.lose(first)
		n.lose(further)
		check.NoError(t, os.RemoveAll(string(n.Tree)+"/sys/class/infiniband"))
		n.wantHealth(n.machine(rules), "failed no_adapter 0/2")
	})
}

func TestUpWaitsForTheStatedPaths(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		const file = "targets: [{name: t, address: 0000000000000a00, paths: 2}]"
		n.list(first)
		m, began := n.machine(file), time.Now()
		n.wantFailure(m, errcode.Partial, "1 of the 2")
		check.That(t, time.Since(began) >= m.Config.Timeout, "it has waited for only %v", time.Since(began))
		check.That(t, n.logged("working on target t") > 5, "it has shown no progress")

		began = time.Now()
		time.AfterFunc(20*time.Second, func() { n.list(first, further) })
		n.up(file)
		check.That(t, time.Since(began) < 30*time.Second, "it has waited for %v", time.Since(began))
		n.wantHealth(m, "ok 2/2")
	})
}

func TestAnAttemptWithTooLittleTimeLeavesTheVerdict(t *testing.T) {
	onTwoPaths(t, func(_ *testing.T, n array) {
		n.list(first)
		m := n.machine("targets: [{name: t, address: 0000000000000a00, paths: 2}]")
		deadline := time.Now().Add(m.Config.Timeout)
		n.SetFilter(func(_, to mad.LID, _ *ib.MAD) bool { // the subnet manager is too slow for the last attempts
			return to == 1 && time.Until(deadline) < 4*time.Second && time.Now().Before(deadline)
		})
		n.wantFailure(m, errcode.Partial, "1 of the 2")
	})
}

func TestABootMakesNoDiagnosis(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		n.up(named)
		n.setState("blocked")
		m, began := n.machine(named), time.Now()
		m.Patient = true
		_, err := n.try(m)
		check.That(t, err == nil && time.Since(began) < time.Second, "got %v after %v", err, time.Since(began))
	})
}

// setState gives both sessions a state.
func (n array) setState(state string) {
	for host := range 2 {
		check.NoError(n.t, n.Put(fmt.Sprintf("sys/class/srp_remote_ports/port-%d:1", host), "state "+state))
	}
}

func TestUpFailsWhileNoPathWorks(t *testing.T) {
	onTwoPaths(t, func(_ *testing.T, n array) {
		n.up(named)
		n.setState("blocked")
		n.wantFailure(n.machine(named), errcode.TimedOut, "no working path")
		time.AfterFunc(8*time.Second, func() { n.setState("running") })
		n.up(named)
	})
}

func TestUpFailsOnADiskThatDoesNotWork(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		n.up(named)
		check.NoError(t, n.Put("sys/class/scsi_host/host0/device/target0:0:0/0:0:0:1", "state offline"))
		began := time.Now()
		n.wantFailure(n.machine(named), errcode.Failed, "offline")
		check.That(t, time.Since(began) < 5*time.Second, "it has waited for %v", time.Since(began))

		// It is no concern of an optional target's, nor of another file's.
		n.up("targets: [{name: t, address: 0000000000000a00, optional: true}]")
		_, err := n.try(n.machineOf("other.yaml", "targets: [0000000000000b00]"))
		check.NoError(t, err)
	}, first, second, third)
}

func TestANamedLUNFailsOnlyOnceItHasBeenThere(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		const file = "timeout: 3s\ntargets: [{name: t, address: 0000000000000a00, luns: [1, 9]}]"
		n.up(file)
		m := n.machine(file)
		n.wantHealth(m, "degraded no_disk 1/1")
		check.NoError(t, n.DeleteDisk("host0"))
		report, _ := m.Health(t.Context())
		check.Equal(t, report.Level.String()+": "+report.Findings[0].Text, "failed: target t shows no disk at LUN 1")
	}, first, second, third)
}

func TestASlowUpShowsProgressAndNoAlarm(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		n.Refuse = func(context.Context, string) ([]string, error) {
			time.Sleep(4 * time.Second)
			return nil, nil
		}
		n.up(named + "mounts: [{source: t/1, path: /absent/a, optional: true}, {source: t/1, path: /absent/a/b, " +
			"optional: true}]\n")
		check.Equal(t, n.logged("waiting"), 0)
		check.Equal(t, n.logged(`"sessions":1`), 1)
		check.Equal(t, n.logged("after 5s, 0 of 3 targets and mounts are done; working on target t"), 1)
	})
}

func TestAnInterruptedUpSaysWhy(t *testing.T) {
	for want, interrupt := range map[string]func(*Reconciler, context.CancelCauseFunc){
		"interrupted by `srpinit down`": func(m *Reconciler, _ context.CancelCauseFunc) {
			_, _ = m.Down(context.Background(), false, false) // only its effect on the up matters
		},
		"interrupted: a signal": func(_ *Reconciler, cancel context.CancelCauseFunc) { cancel(errors.New("a signal")) },
		"interrupted":           func(_ *Reconciler, cancel context.CancelCauseFunc) { cancel(nil) },
	} {
		onTwoPaths(t, func(t *testing.T, n array) {
			n.Refuse = func(ctx context.Context, _ string) ([]string, error) {
				<-ctx.Done()
				return nil, ctx.Err()
			}
			m := n.machine(named + n.mountOf("a00"))
			ctx, cancel := context.WithCancelCause(t.Context())
			defer cancel(nil)
			done := make(chan struct{})
			time.AfterFunc(2*time.Second, func() {
				defer close(done)
				interrupt(m, cancel)
			})
			steps, err := m.Up(ctx)
			<-done
			check.Equal(t, fmt.Sprint(err), want)
			check.Equal(t, fmt.Sprint(steps[0].Errs), "[target t: "+want+"]")
			check.That(t, !strings.Contains(fmt.Sprint(steps[1].Errs), "canceled"), "got %v", steps[1].Errs)
		})
	}
}
