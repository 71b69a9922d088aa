//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	cutFirstPort  = "ip daddr 192.0.2.2 " + dropAll
	cutSecondPort = "ip daddr 203.0.113.2 " + dropAll
)

// rival is a second initiator of LUN 0, with the key 0xb2. It is a SCSI host inside the target, so no cut reaches it.
type rival struct{ t *testing.T }

// newRival leaves the LUN without keys when the test ends.
func newRival(t *testing.T) rival {
	t.Helper()
	const group = "/sys/kernel/config/target/loopback/naa.5001405000000003/tpgt_1"
	on(t, "target", lunTools+fmt.Sprintf(`modprobe -d %s/kernel -a tcm_loop sg; mkdir -p /run/guest/{etc,var}/target/pr
		mkdir -p %s/lun/lun_0; echo naa.5001405000000004 >%[2]s/nexus; ln -s $core/disk0 %[2]s/lun/lun_0/disk`,
		targetCache(t), group))
	r := rival{t}
	t.Cleanup(func() {
		r.persist("--out --register-ignore --param-sark=b2", "--out --clear --param-rk=b2")
		on(t, "target", "g="+group+"; rm $g/lun/lun_0/disk; rmdir $g/lun/lun_0 $g ${g%/*}")
		on(t, "client", "rm -rf /run/srpinit/reservations")
	})
	return r
}

// takeAttentions is a script that lets the rival's next command run.
const takeAttentions = "until sg_turs /dev/sg0 &>/dev/null || [ $? != 6 ]; do :; done; "

// persist runs sg_persist with each set of options.
func (r rival) persist(options ...string) string {
	r.t.Helper()
	script := takeAttentions
	for _, o := range options {
		script += "sg_persist --no-inquiry " + o + " /dev/sg0; "
	}
	return on(r.t, "target", script)
}

func (r rival) register() { r.persist("--out --register --param-sark=b2") }

// preempt does not abort: through tcm_loop, PREEMPT AND ABORT deadlocks the target of Linux 6.12.
func (r rival) preempt(kind int) {
	r.persist(fmt.Sprint("--out --preempt --param-rk=b2 --param-sark=a1 --prout-type=", kind))
}

// view is a disk's registrations and reservation. Keys are sorted, and Type is in sg_persist's words.
type view struct{ Generation, Keys, Holder, Type string }

var (
	generationLine = regexp.MustCompile(`generation=(0x\w+)`)
	keyLine        = regexp.MustCompile(`(?m)^ +(0x\w+)$`)
	holderLines    = regexp.MustCompile(`Key=(0x\w+)\s+scope: LU_SCOPE, +type: (.*)`)
)

func (r rival) view() (v view) {
	r.t.Helper()
	out := r.persist("--read-keys", "--read-reservation")
	var keys []string
	for _, line := range keyLine.FindAllStringSubmatch(out, -1) {
		keys = append(keys, line[1])
	}
	slices.Sort(keys)
	v.Generation, v.Keys = generationLine.FindStringSubmatch(out)[1], strings.Join(keys, " ")
	if held := holderLines.FindStringSubmatch(out); held != nil {
		v.Holder, v.Type = held[1], held[2]
	}
	return v
}

func (r rival) awaitKeys(keys string) {
	r.t.Helper()
	awaitBriefly(r.t, "the keys "+keys, func() bool { return r.view().Keys == keys })
}

// agrees runs a reservation command in the client. Its result and sg_persist must both show these keys and holder.
func (r rival) agrees(args, keys, holder string) {
	t := r.t
	t.Helper()
	var result struct {
		Generation  int
		Reservation struct{ Type, Holder string }
		Keys        []struct {
			Key           string
			Registrations int
		}
	}
	out := inClient(t, 0, "reservation "+args+" --json 2>/tmp/stderr || { cat /tmp/stderr; false; }")
	check.NoError(t, json.Unmarshal([]byte(out), &result))
	var shown []string
	for _, k := range result.Keys {
		shown = append(shown, slices.Repeat([]string{k.Key}, k.Registrations)...)
	}
	seen := r.view()
	seen.Type = strings.NewReplacer(", ", "-", " ", "-").Replace(strings.ToLower(seen.Type))
	held := result.Reservation
	check.Equal(t, view{fmt.Sprintf("%#x", result.Generation), strings.Join(shown, " "), held.Holder, held.Type}, seen)
	check.That(t, seen.Keys == keys && seen.Holder == holder, "%s: got %+v, want %q and %q", args, seen, keys, holder)
}

func (r rival) writes() bool {
	r.t.Helper()
	const conflict = 24 // the exit code of sg3-utils
	out, code := try(r.t, "srplab", "on", "target",
		takeAttentions+"sg_raw --send=512 --infile=/dev/zero /dev/sg0 2a 0 0 0 0 64 0 0 1 0")
	check.That(r.t, code == 0 || code == conflict, "exit %d\n%s", code, out)
	return code == 0
}

// beginWrite starts a write of new data to LUN 0.
// The result waits for its end, reports whether it has worked, and checks that the backing file agrees.
func beginWrite(t *testing.T, device string) (worked func() bool) {
	t.Helper()
	writeShared(t, "image", random(4096))
	on(t, "client", fmt.Sprintf(`rm -f /tmp/dd
		(set +e; dd if=%s/image of=%s bs=4k seek=64 oflag=direct; echo $? >/tmp/dd) >/dev/null 2>&1 &
		until [ -s /tmp/dd ] || [ $(awk '{print $2}' %s/inflight) -gt 0 ]; do sleep 0.05; done`,
		shared, device, sysBlock(device)))
	return func() bool {
		t.Helper()
		code := on(t, "client", `timeout 45 sh -c 'until [ -s /tmp/dd ]; do sleep 0.05; done'; cat /tmp/dd`)
		_, differs := try(t, "srplab", "on", "target", "cmp -n 4096 -i 0:256K "+shared+"/image /run/guest/lun0.img")
		check.That(t, (code == "0\n") == (differs == 0), "dd exited with %s, and cmp with %d", code, differs)
		return differs == 0
	}
}

func canWrite(t *testing.T, device string) bool {
	t.Helper()
	return beginWrite(t, device)()
}

// loginTwoPaths returns the devices of LUN 0: one, or the kernel's two.
func loginTwoPaths(t *testing.T, frontend string) []string {
	t.Helper()
	if frontend != "kernel" {
		return []string{driver(frontend).login(t, openTarget+" "+secondPort+" --lun 0").LUNs[0].Device}
	}
	startKernelRDMA(t)
	return []string{loginDevices(t, openTarget).LUNs[0].Device, clientLogin(t, secondKernelPath).LUNs[0].Device}
}

func TestReservationCommandsAgreeWithSgPersist(t *testing.T) {
	for _, frontend := range []string{"ublk", "kernel"} {
		t.Run(frontend, func(t *testing.T) {
			r, devices := newRival(t), loginTwoPaths(t, frontend)
			disk := devices[0]
			r.agrees("register "+disk+" --key 0xA1", "0xa1 0xa1", "")
			r.agrees("reserve "+strings.TrimPrefix(disk, "/dev/"), "0xa1 0xa1", "0xa1")
			inClient(t, 0, "status --check")
			check.That(t, !r.writes(), "an unregistered host can write")
			for _, device := range devices {
				check.That(t, canWrite(t, device), "%s cannot write", device)
			}
			r.register()
			check.That(t, r.writes(), "a registered host cannot write")
			r.agrees("release "+devices[len(devices)-1], "0xa1 0xa1 0xb2", "")

			r.persist("--out --reserve --param-rk=b2 --prout-type=6")
			inClient(t, 4, "reservation reserve "+disk, "0xb2 holds")
			r.agrees("preempt naa.60014055b1ab00000000000000000000 --victim b2", "0xa1 0xa1", "0xa1")
			check.That(t, !r.writes(), "a fenced host can write")
			r.register()
			r.agrees("unregister "+disk, "0xb2", "")
			r.agrees("register "+disk+" --key a1", "0xa1 0xa1 0xb2", "")
			r.agrees("clear "+disk, "", "")
		})
	}
}

func TestAHostThatIsPreemptedWhileAwayStaysFenced(t *testing.T) {
	// Under type 6, Linux's target does not even tell an unregistered path the disk's size.
	for frontend, kind := range map[string]int{"ublk": 5, "nbd": 6} {
		t.Run(frontend, func(t *testing.T) {
			r, disk := newRival(t), loginTwoPaths(t, frontend)[0]
			inClient(t, 0, "reservation register "+disk+" --key a1")
			r.register()
			r.agrees(fmt.Sprint("reserve ", disk, " --type ", kind), "0xa1 0xa1 0xb2", "0xa1")
			check.That(t, canWrite(t, disk), "the holder cannot write")

			filter(t, dropAll)
			worked := beginWrite(t, disk)
			on(t, "client", `pid=`+daemonPID+`; kill -KILL $(awk '/^PPid/ {print $2}' /proc/$pid/status) $pid
				while [ -e /proc/$pid/fd/0 ]; do sleep 0.1; done`)
			r.preempt(kind)
			fenced := r.view()
			check.That(t, fenced.Keys == "0xb2" && fenced.Holder == "0xb2", "got %+v", fenced)
			heal(t)

			awaitBriefly(t, "both paths", func() bool { // it starts the daemon
				out, _ := try(t, "srplab", "on", "client", clientProgram+" reservation show --json "+disk)
				return strings.Count(out, `"up": true`) == 2 && strings.Contains(out, `"fenced": true`)
			})
			check.That(t, !worked(), "the waiting write has landed")
			check.That(t, !canWrite(t, disk), "a fenced host can write")
			inClient(t, 1, "status --check", "reserved")
			inClient(t, 4, "reservation register "+disk+" --key a1", "has been removed", "--force")
			inClient(t, 4, "reservation preempt "+disk+" --victim b2", "has been removed")
			check.Equal(t, r.view(), fenced)

			r.agrees("register --force "+disk, "0xa1 0xa1 0xb2", "0xb2")
			check.That(t, canWrite(t, disk), "it cannot write after its return")
			inClient(t, 0, "status --check")
		})
	}
}

// registerOnFirstPort leaves the second port cut, and this host with a reservation of a type.
func registerOnFirstPort(t *testing.T, kind int) (r rival, disk string) {
	t.Helper()
	r, disk = newRival(t), loginTwoPaths(t, "ublk")[0]
	filter(t, cutSecondPort)
	awaitBriefly(t, "the loss of the path", func() bool {
		out, _ := try(t, "srplab", "on", "client", clientProgram+" status")
		return strings.Contains(out, "unreachable")
	})
	inClient(t, 0, "reservation register --key a1 "+disk, "a path cannot be registered now")
	r.agrees(fmt.Sprint("reserve ", disk, " --type ", kind), "0xa1", "0xa1")
	return r, disk
}

func cutAllPaths(t *testing.T) {
	t.Helper()
	lost := awaitLogged(t, "no path; I/O waits")
	filter(t, dropAll)
	lost()
}

func TestAReturningPathIsRegisteredIfNothingHasChanged(t *testing.T) {
	r, disk := registerOnFirstPort(t, 6)
	cutAllPaths(t)
	filter(t, cutFirstPort)
	r.awaitKeys("0xa1 0xa1")
	check.That(t, canWrite(t, disk), "the second path cannot write")
	r.agrees("release "+disk, "0xa1", "") // the first path has held it
	heal(t)
	r.awaitKeys("0xa1 0xa1")
}

func TestAReturningPathWaitsForProofAfterAChange(t *testing.T) {
	r, disk := registerOnFirstPort(t, 5)
	cutAllPaths(t)
	r.register()
	before := r.view()
	refused := awaitLogged(t, "registrations have changed")
	filter(t, cutFirstPort)
	refused()
	check.Equal(t, r.view(), before)
	worked := beginWrite(t, disk)
	heal(t)
	check.That(t, worked(), "the write has not waited for the registered path")
	r.awaitKeys("0xa1 0xa1 0xb2")
}

func TestALateKernelPathIsRegisteredUnlessTheHostIsFenced(t *testing.T) {
	r := newRival(t)
	startKernelRDMA(t)
	first := loginDevices(t, openTarget).LUNs[0].Device
	inClient(t, 0, "reservation register --key a1 "+first)
	inClient(t, 0, "reservation reserve "+first)
	r.register()
	second := clientLogin(t, secondKernelPath).LUNs[0].Device
	check.That(t, !canWrite(t, second), "an unregistered path can write")
	r.agrees("register "+second, "0xa1 0xa1 0xb2", "0xa1")
	check.That(t, canWrite(t, second), "the second path cannot write")

	r.preempt(5)
	fenced := r.view()
	inClient(t, 4, "reservation register "+first, "has been removed")
	check.That(t, !canWrite(t, first) && !canWrite(t, second), "a fenced host can write")
	check.Equal(t, r.view(), fenced)
}
