//go:build lab

package lab

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestThePathTunablesReachTheWire(t *testing.T) {
	const (
		data   = opcode + "< 0x20 "
		ours   = "ip saddr 192.0.2.1 " + data
		theirs = "ip saddr 192.0.2.2 " + data
	)
	type seen struct{ ourClass, theirClass, ourECN, theirECN, sharedPort, segmented bool }
	for settings, want := range map[string]seen{
		"": {ourECN: true, segmented: true},
		"--set path.traffic_class=106 --set path.gso=false": {ourClass: true, theirClass: true, ourECN: true},
		"--set path.ecn=false":                              {segmented: true},
	} {
		t.Run(settings, func(t *testing.T) {
			counters := filter(t, ours+"ip dscp 26 counter", theirs+"ip dscp 26 counter",
				ours+"ip ecn ect0 counter", theirs+"ip ecn ect0 counter",
				ours+"udp sport < 49152 counter", ours+"ip id != 0 counter") // only GSO counts the ID up
			attach(t, append(strings.Fields(settings), openTarget)...)
			copyIn(t, 0, 8<<20)
			n := counters()
			hit := func(rule int) bool { return n[rule]+n[len(n)/2+rule] > 0 }
			check.Equal(t, seen{hit(0), hit(1), hit(2), hit(3), hit(4), hit(5)}, want)
		})
	}
}

// Soft RoCE has no ECN, so both ends are ours. The router marks every packet that allows it.
func TestMarkedPacketsAreAnsweredWithCNPs(t *testing.T) {
	port := newSlowPort(t)
	for _, write := range []bool{false, true} {
		sender := map[bool]string{false: storageIP, true: portHost(0)}[write]
		run(t, "nft", fmt.Sprintf(`table ip marks { chain forward { type filter hook forward priority 0;
			ip saddr %[1]s udp dport 4791 ip ecn ect0 ip ecn set ce;
			ip daddr %[1]s %[2]s 0x81 @th,96,8 0x40 udp length 40 counter; }; }`, sender, opcode))
		run(t, "nsenter", port.hosts.enter(program, "bench", embeddedTarget, "--block-size=1m", "--depth=1",
			"--duration=1ms", fmt.Sprint("--write=", write))...)
		rules := run(t, "nft", "list table ip marks")
		run(t, "nft", "delete table ip marks")
		check.That(t, strings.Contains(rules, "packets") && !strings.Contains(rules, "packets 0 "), "no CNP:\n%s", rules)
	}
}

// It judges the drops, which do not depend on the machine's speed. BenchmarkPathSlowPort has the rates.
func TestASlowPortDropsLittle(t *testing.T) {
	port := newSlowPort(t)
	for _, write := range []bool{false, true} {
		_, dropped := portLoad{port, openTarget, write, 40, jumboMTU, time.Second}.alone(t)
		check.That(t, dropped < 0.1, "with write=%v, the port has dropped %.0f%%", write, 100*dropped)
	}
}
