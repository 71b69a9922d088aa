package up

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
)

// outline spells the actions of some steps, and the code of their verdict.
func outline(m *Reconciler, steps []Step) string {
	var words []string
	for _, s := range steps {
		word := string(s.Action)
		if s.Degraded {
			word += "(degraded)"
		}
		words = append(words, word)
	}
	if err := m.Verdict(steps); err != nil {
		words = append(words, fmt.Sprint("exit ", errcode.Of(err)))
	}
	return strings.Join(words, " ")
}

// wantPlanAndUp checks that a dry run changes nothing, and that it and the up that follows have one outline.
func (n *node) wantPlanAndUp(m *Reconciler, want string) []Step {
	n.t.Helper()
	logins, record := len(n.Lines()), n.Get("run/up/"+m.id()+".json")
	plan, err := m.Plan(n.t.Context())
	check.NoError(n.t, err)
	check.That(n.t, outline(m, plan) == want, "the plan is %q, want %q: %+v", outline(m, plan), want, plan)
	check.That(n.t, len(n.Lines()) == logins && n.Get("run/up/"+m.id()+".json") == record, "the plan has left a trace")
	began := time.Now()
	steps, _ := n.try(m)
	check.That(n.t, outline(m, steps) == want, "up did %q, want %q: %+v", outline(m, steps), want, steps)
	check.That(n.t, time.Since(began) < 5*time.Second, "up has waited for %v", time.Since(began))
	return steps
}

// setDrains makes these the drained ports, and ends their sessions.
func (n *node) setDrains(ports ...fakefabric.Node) {
	var table resolve.DrainTable
	for _, port := range ports {
		table = append(table, resolve.Drain{Port: port.GID().String()})
	}
	drains := resolve.DrainsIn(string(n.Tree) + "/run")
	unlock, err := drains.Lock(n.t.Context())
	check.NoError(n.t, err)
	defer unlock()
	check.NoError(n.t, drains.Write(table))
	for _, port := range ports {
		n.lose(port)
	}
}

// hold puts a device-mapper device on a disk.
func (n *node) hold(disk string) {
	check.NoError(n.t, n.Put("sys/class/block/"+disk+"/holders", "dm-0"))
	check.NoError(n.t, n.Put("sys/class/block/dm-0/dm", "name linear"))
}

func TestThePlanLogsInToAMissingPath(t *testing.T) {
	onTwoPaths(t, func(_ *testing.T, n array) {
		n.wantPlanAndUp(n.machine(named), "login")
		n.wantPlanAndUp(n.machine(named), "keep")
		n.lose(further)
		n.wantPlanAndUp(n.machine(named), "login")
		n.lose(further)
		n.list(first)
		n.wantPlanAndUp(n.machine(named), "keep(degraded)")
		n.wantPlanAndUp(n.machine("targets: [{name: t, address: 0000000000000a00, read_only: true}]"), "fail exit 6")
	})
}

func TestUpLeavesADrainAndDoesNotWaitForIt(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		n.up(named)
		n.setDrains(further)
		steps := n.wantPlanAndUp(n.machine(named), "keep(degraded) skip")
		check.ErrorHas(t, steps[1].Errs[0], "`srpinit login "+further.GID().String()+"`")
		strict := n.machine(named)
		strict.RequireAll, strict.ForgetLost = true, true
		n.wantPlanAndUp(strict, "keep(degraded) skip exit 7")
		n.wantPlanAndUp(n.machine("targets: [{name: t, address: 0000000000000a00, paths: 2}]"), "keep(degraded) skip exit 7")
		n.wantPlanAndUp(n.machine("targets: [{name: t, address: 0000000000000a00, paths: 1}]"), "keep(degraded) skip")
		n.wantSessions(first.IOC)

		n.setDrains()
		n.wantPlanAndUp(n.machine(named), "login")
		n.setDrains(first, further)
		n.wantPlanAndUp(n.machine(named), "fail exit 3")
		n.wantSessions()
	})
}

func TestTheDaemonRestsDuringADrainAndSeesItsEnd(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		defer n.follow(n.machine(named))()
		time.Sleep(30 * time.Second)
		n.setDrains(further)
		time.Sleep(30 * time.Second)
		scans := n.nextPort()
		time.Sleep(10 * time.Minute)
		check.Equal(t, n.nextPort(), scans)
		n.wantSessions(first.IOC)
		check.Equal(t, n.logged("is drained, and stays so until `srpinit login "), 1)

		n.setDrains()
		time.Sleep(5 * time.Second)
		n.wantSessions(first.IOC, first.IOC)
		check.Equal(t, n.logged("has ended"), 1)
	})
}

// nextPort changes whenever a local port is opened for discovery.
func (n *node) nextPort() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return int(n.nextLID)
}

func TestADenyRuleTakesItsSessionsDown(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		denied := named + "deny: [{dgid: " + further.GID().String() + "}]"
		n.up(named)
		n.wantPlanAndUp(n.machine(denied), "logout keep")
		n.wantSessions(first.IOC)
		n.wantHealth(n.machine(denied), "ok 1/1")
		n.wantPlanAndUp(n.machine(named), "login")

		check.NoError(t, n.Put("", "rules.conf d ioc_guid=a00"))
		n.wantPlanAndUp(n.machine(named+"rules: rules.conf"), "logout logout fail skip exit 3")
		n.wantSessions()
	})
}

func TestADenyRuleNamesWhatItLeaves(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, n array) {
		check.NoError(t, n.Store(t.Context(), "srp-mlx5_0-1/add_target",
			"id_ext=0000000000000a01,ioc_guid=0000000000000a00,dgid="+further.GID().String()+
				",pkey=ffff,service_id=0000000000000a02,initiator_ext=1"))
		steps := n.wantPlanAndUp(n.machine(named+"deny: [{dgid: "+further.GID().String()+"}]"), "skip login")
		check.ErrorHas(t, steps[0].Errs[0], "denies host0, but another program has made it")

		n.hold("sdb")
		m := n.machine(named + "deny: [{ioc_guid: a00}]")
		plan, err := m.Plan(t.Context())
		check.NoError(t, err)
		check.Equal(t, outline(m, plan), "skip fail fail exit 6")
		check.ErrorHas(t, plan[1].Errs[0], "denies host1, but it stays")
	})
}

func TestAReloadAppliesADenyRule(t *testing.T) {
	onTwoPaths(t, func(_ *testing.T, n array) {
		n.up(named)
		defer n.follow(n.machine(named + "deny: [{dgid: " + further.GID().String() + "}]"))()
		time.Sleep(time.Minute)
		n.wantSessions(first.IOC)
	})
}
