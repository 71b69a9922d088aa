package up

import (
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	onlyFirst  = "targets: [0000000000000a00]\n"
	onlySecond = "targets: [0000000000000b00]\n"
)

func wantKind(t *testing.T, err error, want errcode.Code, text string) {
	t.Helper()
	check.ErrorHas(t, err, text)
	kind := errcode.Of(err)
	check.Equal(t, kind, want)
}

// wantFailure has both the plan and an up fail.
func (n *node) wantFailure(m *Reconciler, kind errcode.Code, text string) {
	n.t.Helper()
	steps, err := m.Plan(n.t.Context())
	check.NoError(n.t, err)
	wantKind(n.t, m.Verdict(steps), kind, text)
	_, err = n.try(m)
	wantKind(n.t, err, kind, text)
}

func (n *node) down(m *Reconciler) {
	n.t.Helper()
	steps, err := m.Down(n.t.Context(), false, false)
	check.NoError(n.t, err)
	check.NoError(n.t, m.Verdict(steps))
}

func TestDaemonYieldsToANewerUp(t *testing.T) {
	for _, viaDown := range []bool{false, true} {
		onFabric(t, func(t *testing.T, n *node) {
			var reloads atomic.Int32
			m := n.machine(onlyFirst)
			m.Outdated = func() { reloads.Add(1) }
			defer n.follow(m)()
			time.Sleep(time.Minute)
			n.up(onlyFirst)
			time.Sleep(time.Minute)
			if viaDown {
				n.down(m)
			}
			check.Equal(t, reloads.Load(), 0)
			n.up(onlySecond)
			time.Sleep(time.Minute)
			n.wantSessions(0xb00)
			check.Equal(t, reloads.Load(), 1)
		}, first, second, third)
	}
}

func TestANewIdentityNeedsADown(t *testing.T) {
	for _, file := range []string{onlyFirst, "allow: [{ioc_guid: a00}]\n"} {
		onFabric(t, func(t *testing.T, n *node) {
			n.up(file)
			m := n.machine(file + "initiator_ext: 7")
			n.wantFailure(m, errcode.InUse, "has changed since")
			stop := n.follow(m)
			time.Sleep(time.Minute)
			stop()
			check.Equal(t, len(n.Lines()), 1)
			n.down(m)
			n.up(file + "initiator_ext: 7")
			n.wantSessions(0xa00)
		}, first, second, third)
	}
}

func TestTwoFilesShareASession(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		other := n.machineOf("other.yaml", onlyFirst)
		_, err := n.try(other)
		check.NoError(t, err)
		n.up(onlyFirst)
		n.up(onlySecond)
		n.wantSessions(0xa00, 0xb00)
		n.up(onlyFirst)
		n.down(other)
		n.wantSessions(0xa00)
		n.down(n.machine(onlyFirst))
		n.wantSessions()
	}, first, second, third)
}

func TestRulesTakeDownOnlyWhatTheyBroughtUp(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		rules := func(name, text string) string {
			check.NoError(t, n.Put("", name+" "+text+"\nd"))
			return "rules=" + filepath.Join(string(n.Tree), name)
		}
		rules("own", "a ioc_guid=a00")
		n.up("rules: own")
		n.up("rules: own", rules("flag", "a ioc_guid=b00"))
		n.wantSessions(0xa00, 0xb00)
		n.up("rules: own")
		n.wantSessions(0xa00, 0xb00)
		n.up("rules: own", rules("flag", "a ioc_guid=c00"))
		n.wantSessions(0xa00, 0xc00)
		n.up("targets: []")
		n.wantSessions(0xc00)
		n.down(n.machine(""))
		n.wantSessions()
	}, first, second, third)
}

func TestDownInterruptsAWaitingUp(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		m := n.machine("targets: [0000000000000a00, 0000000000000b00]")
		ctx, cancel := errcode.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		var waiting sync.WaitGroup
		defer waiting.Wait()
		waiting.Go(func() {
			_, err := m.Up(ctx)
			check.ErrorIs(t, err, errInterrupted)
		})
		time.Sleep(30 * time.Second)
		n.wantSessions(0xa00)
		n.down(m)
		n.wantSessions()
	}, first, third)
}
