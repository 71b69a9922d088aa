package boot

import (
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/ioc"
)

const (
	onInfiniBand = "ib_srp::11:22:fe800000000000000000000000000006::7:0:3:4"
	otherPrefix  = "ib_srp::::20010db8000000000000000000000006::7:0:3:4"
	onRoCE       = "ib_srp::::00000000000000000000ffffc0000201::7:0:3:4"
)

func entry(t *testing.T, address string, optional bool) config.Entry {
	path, err := config.ParseTarget(address)
	check.NoError(t, err)
	return config.Entry{Name: "data", Addresses: []string{address}, Paths: []config.Target{path}, Optional: optional}
}

func plan(t *testing.T, cmdline string, entries ...config.Entry) *Plan {
	line, err := ParseCmdline(cmdline, Mount)
	check.NoError(t, err)
	p, err := NewPlan(line, config.Config{Targets: entries}, nil, true, true)
	check.NoError(t, err)
	return p
}

func TestOnlyARequiredTargetOnIPWaitsForTheNetwork(t *testing.T) {
	for _, c := range []struct {
		plan  *Plan
		waits bool
	}{
		{plan(t, "ip=dhcp srp.target="+onInfiniBand), false},
		{plan(t, "ip=dhcp srp.target="+otherPrefix), false},
		{plan(t, "srp.target="+onInfiniBand+" srp.target=h:1"), false},
		{plan(t, "srp.target="+onInfiniBand, entry(t, "h:1", true)), false},
		{plan(t, "srp.target="+onInfiniBand, entry(t, "h:1", false)), true},
		{plan(t, "srp.target="+onRoCE), true},
		{plan(t, ""), true},
	} {
		b := &Boot{Plan: c.plan}
		check.That(t, len(b.Net.IPs) == 1 && b.connected() != c.waits, "%v: want waiting to be %v", c.plan.Entries(), c.waits)
	}
}

func TestTheFirmwaresInitiatorIDGoesToTheSameControllerOnly(t *testing.T) {
	p := plan(t, "srp.target=0000000000000004 srp.target=0000000000000005", entry(t, otherPrefix, false))
	p.keepIdentity(entry(t, onInfiniBand, false).Paths[0])
	for _, path := range []config.Target{p.Target.Paths[0], p.Config.Targets[0].Paths[0]} {
		check.DeepEqual(t, path.InitiatorExt, new(ioc.Extension(0x11)))
		check.Equal(t, path.InitiatorGUID, 0x22)
	}
	check.Equal(t, p.Target.Paths[1].InitiatorGUID, 0)
}
