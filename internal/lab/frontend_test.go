//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// clientProgram is a copy of srpinit in the client's memory. From the shared directory, each start takes seconds.
const clientProgram = "/tmp/srpinit"

// inClient runs srpinit in the client, through a shell, and checks its exit code and output.
func inClient(t *testing.T, want int, args string, parts ...string) string {
	t.Helper()
	out, code := try(t, "srplab", "on", "client", clientProgram+" "+args)
	check.That(t, code == want, "srpinit %s: exit %d, want %d\n%s", args, code, want, out)
	wantText(t, out, parts...)
	return out
}

// clientSession is a session in the client. Its disks are in the order of their LUNs.
type clientSession struct {
	Path, State, Address string
	Frontend             string
	Reconnects           int
	Reused               bool
	LUNs                 []struct{ Device, WWID string }
}

func clientLogin(t *testing.T, args string) clientSession {
	t.Helper()
	var result struct{ Sessions []clientSession }
	check.NoError(t, json.Unmarshal([]byte(inClient(t, 0, "login --json 2>/dev/null "+args)), &result))
	return result.Sessions[0]
}

func (s clientSession) remote() string {
	return "/sys/class/srp_remote_ports/port-" + strings.TrimPrefix(s.Path, "host") + ":1"
}

func (s clientSession) timers(t *testing.T) string {
	t.Helper()
	return strings.TrimSpace(on(t, "client", "echo $(cat "+s.remote()+"/{reconnect_delay,fast_io_fail_tmo,dev_loss_tmo})"))
}

func wantHosts(t *testing.T, n int) {
	t.Helper()
	check.Equal(t, len(strings.Fields(on(t, "client", "ls /sys/class/scsi_host"))), n)
}

func TestSmokeKernelFrontend(t *testing.T) {
	startKernelRDMA(t)
	on(t, "client", "rmmod ib_srp ib_umad")
	inClient(t, 0, "list 192.0.2.2 2001:db8::2 --trace "+shared+"/umad.pcap",
		"192.0.2.2    "+targetGUID+"  "+targetGUID+"  0100   128    Linux SRP target", "2001:db8::2  "+targetGUID,
		"srpinit login 192.0.2.2:PORT\n")
	wantText(t, run(t, "tshark", "-r", "umad.pcap", "-T", "fields", "-e", "infiniband.grh.sgid", "-e",
		"infiniband.mad.method", "-e", "infiniband.mad.attributeid"),
		"::ffff:192.0.2.3\t0x01\t0x0010", "::ffff:192.0.2.2\t0x81\t0x0012", "2001:db8::2\t0x81\t0x0011")

	s := clientLogin(t, openTarget)
	check.Equal(t, s.LUNs[1].WWID, "naa.60014055b1ab00100000000000000000")
	check.Equal(t, s.timers(t), "5 600 off")
	job := fioJob("16m")
	wantText(t, on(t, "client", fmt.Sprintf("fio %s --filename=%s --direct=1 --ioengine=libaio", strings.Join(job, " "),
		s.LUNs[1].Device)), "err= 0", "READ:", "WRITE:")
	verifyStored(t, job, 1, 16)

	data := random(1 << 20) // it stays in the page cache, because the device stays open
	writeShared(t, "image", data)
	on(t, "client",
		fmt.Sprintf("exec 3>%s; cat %s/image >&3; %s logout %s 3>&-", s.LUNs[0].Device, shared, clientProgram, openTarget))
	wantStored(t, 0, 0, data)
	wantHosts(t, 0)
}

func TestUmadDiscoveryFailures(t *testing.T) {
	startKernelRDMA(t)
	inClient(t, 0, "list 192.0.2.98 192.0.2.99 192.0.2.2", "discover 192.0.2.98", "discover 192.0.2.99", targetGUID)
	inClient(t, 3, "list", "rxe0:1 is RoCE")
	// Each repeat meets a request that the kernel still holds.
	requests := filter(t, opcode+"0x64 counter drop")
	inClient(t, 5, "list 2001:db8::1 --via rxe0:1 --set mad.timeout=20ms --set mad.attempts=5",
		"no answer from 2001:db8::1 after 5 attempts")
	check.Equal(t, requests()[0], 5)

	for _, args := range []string{"list 192.0.2.2", "login id_ext=1,ioc_guid=2,dest=" + openTarget} {
		out, code := try(t, "srplab", "on", "client", "setpriv --reuid=65534 "+clientProgram+" "+args)
		wantText(t, out, "permission denied", "need root")
		check.Equal(t, code, 1)
	}
	on(t, "client",
		"modprobe dummy numdummies=0; ip link add unplugged type dummy; rdma link add rxe1 type rxe netdev unplugged")
	t.Cleanup(func() { on(t, "client", "rdma link delete rxe1; ip link delete unplugged") })
	inClient(t, 1, "list 192.0.2.2 --via rxe1", "rxe1:1: the port is down")
}

func TestKernelRefusals(t *testing.T) {
	startKernelRDMA(t)
	const ids = "id_ext=" + targetGUID + ",ioc_guid=" + targetGUID
	inClient(t, 4, "login "+guardedTarget, "0x00010006", "missing from the target's ACL",
		"0x0000000000000000505400fffe000003")
	inClient(t, 4, "login "+guardedTarget+" --io-class ff00 --initiator-ext cd", "0x505400fffe00000300000000000000cd")
	inClient(t, 4, "login 192.0.2.2:5556", "reason 8", "port is probably wrong", "tried 3 times")
	inClient(t, 4, "login 'id_ext=1,ioc_guid=2,dest="+openTarget6+"'", "0x00010003")
	inClient(t, 5, "login "+ids+",dest=192.0.2.99:1 --set login.attempts=1", "no neighbour")
	inClient(t, 5, "login "+ids+",dest=192.0.2.1:1 --set kernel.login_timeout=500ms",
		"no answer from 192.0.2.1:1 within 500ms", "tried 3 times")
	inClient(t, 3, "login "+openTarget+" --lun 7", "no disk at LUN 7")
	inClient(t, 7, "login "+openTarget+" "+ids+",initiator_ext=1,dest="+guardedTarget+" --require-all", "0x00010006")
	inClient(t, 6, "login "+openTarget+" --socket /tmp/s --foreground", "rdma_rxe")
	wantHosts(t, 0)

	// The target admits the ID that was printed.
	run(t, "srplab", "allow", "0x505400fffe00000300000000000000cd")
	inClient(t, 0, "login "+ids+",dest="+guardedTarget+
		",cmd_sg_entries=255,queue_size=512 --io-class ff00 --initiator-ext cd", "asked=512 granted=127")
}

func TestKernelPaths(t *testing.T) {
	startKernelRDMA(t)
	const ids = "id_ext=" + targetGUID + ",ioc_guid=" + targetGUID
	on(t, "client", fmt.Sprintf("echo %s,dest=%s >%s; echo '%[1]s,dest=%[4]s,initiator_ext=6' >%[3]s", ids, openTarget,
		addTarget, openTarget6))
	theirs := clientLogin(t, openTarget)
	theirs6 := clientLogin(t, "'"+openTarget6+"' --initiator-ext 6")
	check.That(t, theirs.Reused && theirs.Path == "host0" && theirs6.Reused && theirs6.Path == "host1",
		"got %+v and %+v", theirs, theirs6)
	inClient(t, 6, "login 192.0.2.12:5555", "--initiator-ext", "leads to "+openTarget)
	inClient(t, 6, "login 192.0.2.2:5556", "--initiator-ext")

	ours := clientLogin(t, "192.0.2.12:5555 --initiator-ext 1 --via rxe0:1 --set kernel.max_cmd_per_lun=7")
	check.That(t, !ours.Reused && clientLogin(t, "192.0.2.12:5555 --initiator-ext 1").Reused,
		"the second login is the reuse")
	check.Equal(t, ours.timers(t), "5 600 off") // its paths have no map
	check.Equal(t, theirs.timers(t), "10 15 600")
	check.Equal(t, on(t, "client", "cat /sys/class/scsi_host/"+ours.Path+"/cmd_per_lun"), "7\n")
	wantHosts(t, 3)

	inClient(t, 0, "logout '"+openTarget6+"' "+theirs.LUNs[1].Device, "host0", "host1")
	check.Equal(t, ours.timers(t), "5 600 off")
	for _, step := range [][2]string{
		{"fast_io_fail_tmo=off", "5 off 600"},
		{"dev_loss_tmo=1h", "5 600 3600"},
		{"reconnect_delay=off", "off 600 3600"},
		{"dev_loss_tmo=9", "off off 9"},
	} {
		check.Equal(t, clientLogin(t, "192.0.2.12:5555 --initiator-ext 1 --set kernel."+step[0]).timers(t), step[1])
	}

	on(t, "client", fmt.Sprintf("echo %s,dest=%s >%s", ids, openTarget, addTarget))
	inClient(t, 0, "logout --all", ours.Path)
	inClient(t, 0, "status", "rxe0:1  "+openTarget+"  running", "made by another program: host0")
	wantHosts(t, 1)
}

func TestKernelDisksInUse(t *testing.T) {
	startKernelRDMA(t)
	s := clientLogin(t, openTarget+" --lun 1")
	check.Equal(t, on(t, "client", "ls /dev/sd*"), s.LUNs[0].Device+"\n")
	on(t, "client", fmt.Sprintf("mkfs.ext4 -qF %s 16M; mount %[1]s /mnt", s.LUNs[0].Device))
	inClient(t, 6, "logout --all", "is mounted or held")
	inClient(t, 6, "login "+openTarget+" --foreground", "already attached")
	on(t, "client", "echo kept >/mnt/file; sync -f /mnt")
	inClient(t, 0, "logout --all --force")
	on(t, "client", "umount /mnt")

	on(t, "client", fmt.Sprintf(`%s login %s --read-only --foreground >/tmp/out 2>&1 &
		until grep -q 'until interrupted' /tmp/out; do kill -0 $!; sleep 0.1; done
		disk=$(awk '$1 == 1 {print $NF}' /tmp/out)
		if dd if=/dev/zero of=$disk count=1; then exit 1; fi
		mount -o ro,noload $disk /mnt; umount /mnt
		kill $!; wait $!`, clientProgram, openTarget))
	wantHosts(t, 0)
}

// With the kernel's own timers, this write fails after 15 s.
func TestSinglePathOutlastsAnOutage(t *testing.T) {
	startKernelRDMA(t)
	s := clientLogin(t, openTarget)
	data := random(4096)
	writeShared(t, "image", data)
	t.Cleanup(func() { try(t, "srplab", "on", "target", "echo 1 >"+portGroup+"/enable") })
	on(t, "target", "echo 0 >"+portGroup+"/enable")
	on(t, "client", fmt.Sprintf(`(set +e; dd if=%s/image of=%s bs=4k oflag=direct; echo exit $? >/tmp/dd) >/dev/null 2>&1 &
		until [ $(cat %s/failed_reconnects) -ge 4 ]; do sleep 0.2; done`, shared, s.LUNs[0].Device, s.remote()))
	inClient(t, 1, "status --check", "  blocked", "has no working path")
	inClient(t, 6, "logout --all", "writes may be waiting")
	on(t, "target", "echo 1 >"+portGroup+"/enable")
	wantText(t, on(t, "client", "until [ -s /tmp/dd ]; do sleep 0.1; done; cat /tmp/dd"), "exit 0")
	wantStored(t, 0, 0, data)
}

// The kernel still takes such a session for running, and a flush cannot be interrupted.
func TestLogoutFromASilentTarget(t *testing.T) {
	startKernelRDMA(t)
	clientLogin(t, openTarget)
	filter(t, "udp dport 4791 drop")
	inClient(t, 5, "logout 192.0.2.2 --timeout 2s", "cannot flush", "--force")
	on(t, "client", clientProgram+
		" logout --all --force --timeout 8s || [ $? = 5 ]; while [ -e /sys/class/srp_remote_ports/port-0:1 ]; "+
		"do sleep 0.1; done")
}
