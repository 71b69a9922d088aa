//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// onBothPaths runs a test for the client, first without the kernel's RDMA and then with it.
func onBothPaths(t *testing.T, test func(t *testing.T, kernel bool)) {
	t.Run("userspace", func(t *testing.T) { test(t, false) })
	t.Run("kernel", func(t *testing.T) {
		startKernelRDMA(t)
		test(t, true)
	})
}

// wantDiagnosis runs doctor in the client, and checks its exit code and its last step.
// A skipped multipath step does not count, since these tests use one path. Nor does a health step that is sound.
func wantDiagnosis(t *testing.T, code int, args, last string, parts ...string) {
	t.Helper()
	out := inClient(t, code, "doctor "+args, parts...)
	t.Log(out)
	steps, _, _ := strings.Cut(out, "\nNext:")
	var verdict string
	for line := range strings.Lines(steps) {
		fields := strings.Fields(line)
		isStep := strings.HasPrefix(line, "  ") && !strings.HasPrefix(line, "   ") && len(fields) >= 2
		if isStep && !slices.Contains([]string{"multipath skipped", "health ok"}, fields[0]+" "+fields[1]) {
			verdict = fields[0] + " " + fields[1]
		}
	}
	check.Equal(t, verdict, last)
}

// nameForLIO returns the one name that identity prints for LIO.
func nameForLIO(t *testing.T, args string) string {
	t.Helper()
	var names []string
	for line := range strings.Lines(inClient(t, 0, "identity "+args)) {
		if fields := strings.Fields(line); fields[0] == "LIO" {
			names = append(names, fields[1])
		}
	}
	check.That(t, len(names) == 1, "got the names %q", names)
	return names[0]
}

func TestIdentityOpensTheACL(t *testing.T) {
	onBothPaths(t, func(t *testing.T, kernel bool) {
		for _, tc := range []struct{ identity, flags string }{
			{"", ""},
			{guardedTarget, " --initiator-ext target-guid --io-class ff00"},
		} {
			name := nameForLIO(t, tc.identity+tc.flags)
			inClient(t, 4, "login "+guardedTarget+tc.flags, "ACL name for LIO, under a target named by its GID: "+name)
			run(t, "srplab", "allow", name)
			check.Equal(t, len(loginDevices(t, guardedTarget+tc.flags).LUNs), 1)
			check.Equal(t, nameForLIO(t, guardedTarget+tc.flags), name) // now the daemon has the port
			inClient(t, 0, "logout --all")
			on(t, "target", "cd /sys/kernel/config/target/srpt/0x*/tpgt_1/acls/"+name+"; rm lun_0/lun; rmdir lun_0 $PWD")
		}
		wantText(t, inClient(t, 0, "identity"),
			map[bool]string{false: "eth0, on the userspace path", true: "rxe0:1, on the kernel path"}[kernel])
	})
}

func TestDoctor(t *testing.T) {
	onBothPaths(t, func(t *testing.T, kernel bool) {
		if kernel {
			on(t, "client", "rmmod ib_srp")
			wantDiagnosis(t, 0, openTarget, "LUNs skipped", "ib_srp is not loaded; a login will load it",
				"only --login tries it")
			on(t, "client", "test ! -e /sys/module/ib_srp")
		}
		wantDiagnosis(t, 0, openTarget+" --login --set queue_depth=512", "LUNs ok", "has disks at LUN 0 1",
			"up to 4096 bytes", "queue depth 127 of the 512 asked for")
		wantDiagnosis(t, 4, guardedTarget+" --login", "login failed", "missing from the target's ACL",
			"0x0000000000000000505400fffe000003")
		wantDiagnosis(t, 4, "192.0.2.2:5556 --login", "login failed", "port is probably wrong")
		wantDiagnosis(t, 3, openTarget+" --login --lun 7", "LUNs failed", "no disk at LUN 7")
		wantDiagnosis(t, 5, "192.0.2.99:5555 --set mad.attempts=3", "path failed", "firewall")
		wantHosts(t, 0)
		inClient(t, 0, "status", "no SRP session")
	})
}

func TestDoctorFindsADisabledPort(t *testing.T) {
	onBothPaths(t, func(t *testing.T, _ bool) {
		t.Cleanup(func() { on(t, "target", "echo 1 >"+portGroup+"/enable") })
		on(t, "target", "echo 0 >"+portGroup+"/enable")
		wantDiagnosis(t, 4, openTarget+" --login", "login failed", "0x00010001", "probably disabled")
	})
}

func TestDoctorFindsASmallerMTUAtTheTarget(t *testing.T) {
	onBothPaths(t, func(t *testing.T, kernel bool) {
		on(t, "target", "ip link set eth0 mtu 1500")
		t.Cleanup(func() { on(t, "target", "ip link set eth0 mtu 9000") })
		out, code := try(t, "srplab", "on", "client", clientProgram+" doctor --login "+openTarget)
		t.Log(out)
		check.That(t, code != 0, "doctor found nothing")
		wantText(t, out, "smaller MTU than the local port")
		if kernel {
			wantHosts(t, 0)
			return
		}
		wantText(t, out, "MTU      failed", "--set path.mtu=1024")
		wantDiagnosis(t, 0, openTarget+" --set path.mtu=1024", "LUNs ok")
	})
}

// The target's log is the witness, as it names each channel that a login closes.
func TestDoctorLeavesALiveSessionAlone(t *testing.T) {
	evictions := watchTarget(t, "closed existing channel")
	onBothPaths(t, func(t *testing.T, kernel bool) {
		d := loginDevices(t, openTarget)
		before := evictions()
		finish := d.startFio(1, 16, "--rate=,512k")
		wantDiagnosis(t, 0, openTarget+" --login", "LUNs ok", "attached as "+d.Path+" and running",
			"LUN 1 is "+d.LUNs[1].Device)
		wantDiagnosis(t, 0, "--login", "LUNs ok", d.Path+" on ")
		if kernel {
			wantDiagnosis(t, 6, "192.0.2.12:5555 --login", "login failed", "already has these initiator and target IDs")
		} else { // the daemon holds UDP port 4791
			wantDiagnosis(t, 0, "192.0.2.12:5555", "LUNs ok", "192.0.2.12:5555 admits it too")
		}
		wantDiagnosis(t, 0, openTarget+" --login --initiator-ext 9", "LUNs ok",
			"admits initiator 0000000000000009505400fffe000003")
		// A probe from another machine, with the very IDs of the session.
		wantExit(t, 0, []string{"doctor", openTarget, "--frontend", "socket", "--initiator-guid", "505400fffe000003"},
			"admits initiator 0000000000000000505400fffe000003")
		d.wantBusy()
		finish()
		var status struct{ Sessions []clientSession }
		check.NoError(t, json.Unmarshal([]byte(inClient(t, 0, "status --check --json")), &status))
		check.Equal(t, fmt.Sprint(len(status.Sessions), status.Sessions[0].Reconnects), "1 0")
		check.Equal(t, evictions(), before)
	})
}

func TestDoctorGivesEachAddressTheIDOfTheFirst(t *testing.T) {
	run(t, "sh", "-ec", `ip link add first address 02:00:00:00:00:77 type veth peer name void
		ip addr add 198.51.100.1/24 dev first; ip link set first up; ip link set void up`)
	t.Cleanup(func() { run(t, "ip", "link", "delete", "first") })
	writeShared(t, "doctor.yaml",
		[]byte("mad: {attempts: 3}\ntargets: [{name: scratch, socket: s, address: [198.51.100.2:5555, "+openTarget+"]}]"))
	const id = "0000000000000000000000fffe000077"
	wantExit(t, 5, []string{"doctor", "--config", "doctor.yaml"}, "path     failed   discover 198.51.100.2",
		"scratch at "+openTarget, "admits initiator "+id)
	wantExit(t, 0, []string{"identity", "scratch", "--config", "doctor.yaml"}, "0x"+id)
}
