//go:build lab

package lab

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const bothPorts = openTarget + " " + secondPort

// secondKernelPath has IDs of its own, or ib_srp would take it for the first path.
const secondKernelPath = "--via 203.0.113.3 --initiator-ext 1 " + secondPort

// The target's two ports: their addresses, and their directories in its configfs.
var (
	portIPs  = []string{"192.0.2.2", "203.0.113.2"}
	portDirs = []string{portGroup, "/sys/kernel/config/target/srpt/5054:00ff:fe00:0102/tpgt_1"}
)

func cutOff(t testing.TB, addrs ...string) {
	t.Helper()
	set := "{ " + strings.Join(addrs, ", ") + " } "
	filter(t, "ip daddr "+set+dropAll, "ip saddr "+set+dropAll)
}

func numbers(t testing.TB, text string) (all []int) {
	t.Helper()
	for field := range strings.FieldsSeq(text) {
		n, err := strconv.Atoi(field)
		check.NoError(t, err)
		all = append(all, n)
	}
	return all
}

// storedThrough returns the mebibytes that the target has taken on each of its ports, by LUN.
func storedThrough(t *testing.T) (byLUN [2][2]int) {
	t.Helper()
	files := fmt.Sprintf("{%s}/lun/lun_{0,1}/statistics/scsi_tgt_port/write_mbytes", strings.Join(portDirs, ","))
	for i, n := range numbers(t, on(t, "target", "cat "+files)) {
		byLUN[i%2][i/2] = n
	}
	return byLUN
}

// awaitStored waits until each LUN has taken two more mebibytes on each of its chosen ports.
func awaitStored(t *testing.T, portsByLUN ...[]int) {
	t.Helper()
	before := storedThrough(t)
	awaitBriefly(t, fmt.Sprint("writes on the ports ", portsByLUN), func() bool {
		now := storedThrough(t)
		for lun, ports := range portsByLUN {
			if slices.ContainsFunc(ports, func(port int) bool { return now[lun][port] < before[lun][port]+2 }) {
				return false
			}
		}
		return true
	})
}

func awaitAllPaths(t *testing.T) {
	t.Helper()
	awaitBriefly(t, "all paths", func() bool {
		_, code := try(t, "srplab", "on", "client", clientProgram+" status --check")
		return code == 0
	})
}

// writeData is an nft match for the packets of writes.
const writeData = " udp dport 4791 meta length > 2000 "

// awaitWritesAt waits until the client has sent data to each address. It mends any cut.
func awaitWritesAt(t *testing.T, addrs ...string) {
	t.Helper()
	var rules []string
	for _, addr := range addrs {
		rules = append(rules, "ip daddr "+addr+writeData+"counter")
	}
	sent := filter(t, rules...)
	awaitBriefly(t, fmt.Sprint("writes at ", addrs), func() bool { return slices.Min(sent()[len(rules):]) > 8 })
}

// cutUnderWrites cuts a path that carries writes, starting with a WRITE.
func cutUnderWrites(t *testing.T, addr string) {
	t.Helper()
	awaitWritesAt(t, addr)
	lost := filter(t, opcode+"{ 0, 4 } @th,416,8 0x2a ip daddr "+addr+" counter drop")
	awaitBriefly(t, "a lost WRITE", func() bool { return lost()[1] > 0 })
	cutOff(t, addr)
}

// awaitDrained returns when all requests have ended that the devices had at the call. fio must not have ended.
func (p pair) awaitDrained() {
	for lun, d := range p {
		on(d.t, "client", fmt.Sprintf("until [ $(awk '{print $1 + $2}' %s/inflight) = 0 ]; do sleep 0.05; done",
			sysBlock(d.LUNs[lun].Device)))
		d.wantBusy()
	}
}

// fio reads its blocks back as it goes, so the faults meet reads too.
func TestBothPathsThroughCutsAndKills(t *testing.T) {
	both := loginBoth(t, bothPorts+" --set channels=2")
	const options = "--rate=,512k --verify_backlog=4"
	finish := both.startFio(20, options)
	for _, port := range []int{0, 1, 0} { // each return must work, since the next cut leaves no other path
		cutUnderWrites(t, portIPs[port])
		both.awaitDrained()
		heal(t)
		awaitAllPaths(t)
	}
	finish()

	finish = both.startFio(16, options)
	kill := func() {
		on(t, "client", "pid="+daemonPID+"; kill -KILL $pid; while [ -e /proc/$pid/fd/0 ]; do sleep 0.1; done")
	}
	awaitWritesAt(t, portIPs...)
	kill()
	cutUnderWrites(t, portIPs[1])
	kill()
	both[0].wantBusy()
	finish()
	heal(t)
	awaitAllPaths(t)
	for _, d := range both {
		check.DeepEqual(t, d.status().LUNs, d.LUNs)
	}
}

func TestAnAddressThatIsSilentAtLoginJoinsLater(t *testing.T) {
	cutOff(t, portIPs[1])
	d := driver("ublk").login(t, bothPorts+" --lun 0")
	wantReport(t, 0, "status", secondPort+" has not answered")
	finish := d.startFio(0, 10, "--rate=,512k")
	awaitWritesAt(t, portIPs...)
	cutUnderWrites(t, portIPs[0])
	d.wantBusy()
	finish()
	check.DeepEqual(t, d.status().LUNs, d.LUNs)
}

// A plain login at either address would close the channels at the other. A further one closes nothing, not even
// the channels that it replaces.
func TestTwoAddressesOfOnePortUnderWrites(t *testing.T) {
	addrs := []string{"192.0.2.2", "192.0.2.12"}
	channels := func() int { return numbers(t, on(t, "target", "rdma res show qp | grep -c 'type RC' || true"))[0] }
	others := channels()
	d := driver("ublk").login(t, openTarget+" "+sameTargetPort+" --lun 0 --set channels=2")
	for _, cut := range [][]string{addrs[:1], addrs[1:], addrs} {
		evictions := watchTarget(t, "closed existing channel")
		finish := d.startFio(0, 6, "--rate=,1m")
		awaitWritesAt(t, addrs...)
		cutOff(t, cut...)
		d.wantBusy()
		if len(cut) == len(addrs) {
			awaitBriefly(t, "the pause", func() bool { return d.status().State == "paused" })
			heal(t)
		}
		finish()
		heal(t)
		awaitAllPaths(t)
		check.That(t, len(cut) == len(addrs) || evictions() == "0", "the return of %s has closed a channel", cut)
		awaitBriefly(t, "the end of the old channels", func() bool { return channels() <= others+4 })
	}
}

// The states, as Linux's target numbers them.
const optimized, nonOptimized, standby, unavailable, transitioning = 0, 1, 2, 3, 15

func groupDir(lun, port int) string {
	return fmt.Sprintf("/sys/kernel/config/target/core/fileio_0/disk%d/alua/port%d", lun, port)
}

// groupEachPort gives each LUN an ALUA group for each port, in which only the target changes the states.
func groupEachPort(t *testing.T) {
	var create, remove string
	for lun := range 2 {
		for port, dir := range portDirs {
			group, member := groupDir(lun, port), fmt.Sprintf("%s/lun/lun_%d/alua_tg_pt_gp", dir, lun)
			create += fmt.Sprintf("mkdir %s; echo %d >%[1]s/tg_pt_gp_id; echo 1 >%[1]s/alua_access_type; echo port%[3]d >%s\n",
				group, port+2, port, member)
			remove += fmt.Sprintf("[ ! -d %s ] || { echo default_tg_pt_gp >%s; rmdir %[1]s; }\n", group, member)
		}
	}
	t.Cleanup(func() { on(t, "target", remove) })
	on(t, "target", create)
}

// setStates gives LUN 0 those states on the two ports, and LUN 1 the same two the other way round.
func setStates(t *testing.T, first, second int) {
	t.Helper()
	var script string
	for lun, states := range [][]int{{first, second}, {second, first}} {
		for port, state := range states {
			script += fmt.Sprintf("echo %d >%s/alua_access_state\n", state, groupDir(lun, port))
		}
	}
	on(t, "target", script)
}

func TestEachLUNFollowsItsActivePort(t *testing.T) {
	groupEachPort(t)
	setStates(t, optimized, standby)
	d := driver("ublk").login(t, bothPorts)
	second := d
	second.Path += "-1" // which names fio's files
	underLoad := func(mebibytes int, change func()) {
		finish := pair{d, second}.startFio(mebibytes, "--rate=,2m")
		change()
		finish()
	}
	// wantOn checks that LUN 0 uses only that port, and LUN 1 only the other.
	wantOn := func(port int) {
		t.Helper()
		awaitStored(t, []int{port}, []int{1 - port})
		before := storedThrough(t)
		awaitStored(t, []int{port}, []int{1 - port})
		now := storedThrough(t)
		check.That(t, now[0][1-port] == before[0][1-port] && now[1][port] == before[1][port],
			"the other ports have taken writes: %v, then %v", before, now)
	}
	underLoad(32, func() {
		wantOn(0)
		setStates(t, standby, optimized)
		wantOn(1)
	})
	underLoad(40, func() {
		setStates(t, transitioning, transitioning)
		setStates(t, nonOptimized, unavailable)
		wantOn(0)
		setStates(t, nonOptimized, optimized)
		wantOn(1)
	})
	underLoad(12, func() { // only SET TARGET PORT GROUPS lets fio end
		on(t, "target", "for group in /sys/kernel/config/target/core/fileio_0/disk?/alua/port?; do "+
			"echo 3 >$group/alua_access_type; done")
		setStates(t, standby, standby)
		d.wantBusy()
	})
	check.Equal(t, d.status().Reconnects, 0)
}
