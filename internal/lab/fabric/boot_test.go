//go:build lab

package fabric

import (
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/lab/labtest"
)

const (
	rootSize = 48 // MiB
	nodeGUID = "505400fffe000004"
	// rootPath names LUN 0 behind the target's high port, as iPXE would.
	rootPath = "root=ib_srp::::" + highGID + "::" + targetGUID + ":0:" + targetGUID + ":" + targetGUID + " rw"
)

// bootNode stores a root on LUN 0, and starts the node. finish checks that the root's job has run and was written.
func bootNode(t *testing.T, job, cmdline string, qemu ...string) (n *labtest.Node, finish func()) {
	t.Helper()
	token := labtest.BusyboxRoot(t, job)
	labtest.MakeDisk(t, rootSize)
	labtest.Store(t, 0, "root.img")
	t.Cleanup(func() {
		// A node does not log out of its root, so the target must drop its sessions.
		on(t, "target", "for port in "+portGroups+"; do if grep -q 1 $port/enable; then "+
			"echo 0 >$port/enable; echo 1 >$port/enable; fi; done; dd if=/dev/zero of=/run/guest/lun0.img bs=1M count=2 "+
			"conv=notrunc status=none")
		on(t, "client", "while ibnetdiscover -l | grep -q "+nodeGUID+"; do sleep 0.2; done")
	})
	n = labtest.PowerOn(t, labtest.Image(t), cmdline, qemu...)
	return n, func() {
		t.Helper()
		n.WantPowerOff()
		labtest.WantCleanLUN(t, rootSize, token)
	}
}

func TestBootFromARootPath(t *testing.T) {
	begin(t)
	n, finish := bootNode(t, "/bin/srpinit status --check", "ip=ib0:dhcp srp.hca=softib0 srp.port_number=1 "+rootPath)
	n.Expect("ignoring srp.hca", "REAL INIT", lun0WWID+` +/dev/sd`, "softib0:1 .*running", `Health: \S*ok`)
	finish()
}

// The low port has only its usual ACLs. The high one admits the node only by iPXE's ID.
func TestBootFromAnSBFT(t *testing.T) {
	begin(t)
	const initiator = "1111222233334444" + nodeGUID // iPXE takes the port's GUID, as the kernel must
	on(t, "target", `cd /sys/kernel/config/target/srpt; rm 5054:00ff:fe00:0102/tpgt_1/acls/*0004/lun_?/lun
		rmdir 5054:00ff:fe00:0102/tpgt_1/acls/*0004/lun_? 5054:00ff:fe00:0102/tpgt_1/acls/*0004
		mkdir -p 0x`+highGID+`/tpgt_1/lun/lun_0; cd 0x`+highGID+`/tpgt_1
		ln -s /sys/kernel/config/target/core/fileio_0/disk0 lun/lun_0/disk
		mkdir -p acls/0x`+initiator+`/lun_0; ln -s $PWD/lun/lun_0 acls/0x`+initiator+`/lun_0/lun`)
	t.Cleanup(func() {
		on(t, "target", `cd /sys/kernel/config/target/srpt; byID=0x`+highGID+`/tpgt_1
			rm $byID/acls/*/lun_0/lun; rmdir $byID/acls/*/lun_0 $byID/acls/*; rm $byID/lun/lun_0/disk
			rmdir $byID/lun/lun_0 $byID ${byID%/*}; cd 5054:00ff:fe00:0102/tpgt_1; grep -q 1 enable || echo 1 >enable
			for lun in lun_0 lun_1; do
				mkdir -p acls/5054:00ff:fe00:0004/$lun; ln -s $PWD/lun/$lun acls/5054:00ff:fe00:0004/$lun/lun; done`)
	})
	table := labtest.SBFT{
		InitiatorID: initiator, TargetID: targetGUID + targetGUID, SGID: "fe80000000000000" + nodeGUID, DGID: highGID,
		ServiceID: targetGUID,
	}
	n, finish := bootNode(t, "/bin/srpinit status --json", "rw", table.Options(t)...)
	n.Expect("REAL INIT", `"initiator_id": "`+initiator)
	finish()
}

func TestBootWaitsForTheSubnetManagerAndTheTarget(t *testing.T) {
	begin(t)
	enable := disable(t, "0102")
	run(t, "srplab", "opensm", "off")
	startSM := sync.OnceFunc(func() { run(t, "srplab", "opensm", "on") })
	t.Cleanup(startSM)
	n, finish := bootNode(t, "/bin/srpinit status --check", rootPath)
	n.Expect("waiting: .*subnet manager")
	outage(15 * time.Second)
	startSM()
	n.Expect("waiting: .*(refused|rejected|disabled)")
	outage(15 * time.Second)
	enable()
	n.Expect("REAL INIT", `Health: \S*ok`)
	finish()
}
