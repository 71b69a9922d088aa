//go:build lab

package verbs

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
)

const (
	targetGUID = "505400fffe000002"
	ids        = "id_ext=" + targetGUID + ",ioc_guid=" + targetGUID
	// The target's two ports on InfiniBand, as TARGETs that need no discovery.
	lowLine  = ids + ",service_id=" + targetGUID + ",dgid=fe80000000000000505400fffe000002"
	highLine = ids + ",service_id=" + targetGUID + ",dgid=fe80000000000000505400fffe000102"
	// lowGroup is the target's first port in configfs, on either fabric.
	lowGroup = "/sys/kernel/config/target/srpt/5054:00ff:fe00:0002/tpgt_1"

	lun0WWID = "naa.60014055b1ab00000000000000000000"
	lun1WWID = "naa.60014055b1ab00100000000000000000"
)

// fabric joins two ports of the client to two of the target. Each cable carries two of the four paths.
type fabric struct {
	// onePath and fourPaths are arguments of a login. Neither needs discovery.
	onePath, fourPaths string
	// firstPort is the TARGET of the target's first port.
	firstPort string
	// cables are the client's first and second, and then the target's second and first.
	cables []string
	// move pulls a cable or plugs it in.
	move func(t testing.TB, cable string, in bool)
}

// pull takes a cable out until plug is called or the test ends.
func (f fabric) pull(t testing.TB, cable string) (plug func()) {
	t.Helper()
	plug = sync.OnceFunc(func() { f.move(t, cable, true) })
	t.Cleanup(plug)
	f.move(t, cable, false)
	return plug
}

// infiniBand names its cables by their ports at the switch.
var infiniBand = fabric{
	onePath:   "--via softib0 " + lowLine,
	fourPaths: lowLine + " " + highLine,
	firstPort: lowLine,
	cables:    []string{"3", "13", "12", "2"},
	move: func(t testing.TB, cable string, in bool) {
		t.Helper()
		if !in {
			run(t, "srplab", "cable", "out", cable)
			return
		}
		run(t, "srplab", "cable", "in", cable)
		awaitActivePorts(t)
	},
}

func awaitActivePorts(t testing.TB) {
	t.Helper()
	for _, guest := range []string{"target", "client"} {
		on(t, guest, `for state in /sys/class/infiniband/*/ports/1/state; do
			until grep -q ACTIVE $state; do sleep 0.1; done; done`)
	}
}

// roce names its cables by their MAC addresses. A pulled one still carries the lab's own connections, which use TCP.
var roce = fabric{
	onePath:   at("192.0.2.2"),
	fourPaths: at("192.0.2.2", "203.0.113.2", "198.51.100.2", "198.51.100.130"),
	firstPort: at("192.0.2.2"),
	cables:    []string{"52:54:00:00:00:03", "52:54:00:00:01:03", "52:54:00:00:01:02", "52:54:00:00:00:02"},
	move: func(t testing.TB, cable string, in bool) {
		t.Helper()
		if in {
			run(t, "nft", "delete table bridge cable")
			return
		}
		run(t, "nft", fmt.Sprintf(`table bridge cable { chain postrouting { type filter hook postrouting priority 0
			ether saddr %s udp dport 4791 drop; ether daddr %[1]s udp dport 4791 drop; }; }`, cable))
	},
}

// at returns the TARGETs for some of the target's addresses.
func at(addresses ...string) string {
	var lines []string
	for _, address := range addresses {
		lines = append(lines, ids+",dest="+address+":5555")
	}
	return strings.Join(lines, " ")
}

// addRoCEPorts gives the client two adapters. Its second has a subnet in common with each port of the target.
func addRoCEPorts() error {
	_, err := labtest.Output("sh", "-ec", `srplab rdma on; srplab on client "set -e; $0"; srplab on target "set -e; $1"`,
		`echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore; echo 2 >/proc/sys/net/ipv4/conf/all/arp_announce
		ip link set eth1 mtu 9000 up
		ip address add 198.51.100.3/25 dev eth1; ip address add 198.51.100.131/25 dev eth1
		rdma link add rxe1 type rxe netdev eth1`,
		`admit() {
			ip address add $2/25 dev eth$1; cd /sys/kernel/config/target/srpt/5054:00ff:fe00:0${1}02/tpgt_1
			for n in 0 1; do mkdir -p acls/$2/lun_$n; ln -s $PWD/lun/lun_$n acls/$2/lun_$n/lun; done
		}
		admit 0 198.51.100.2; admit 1 198.51.100.130`)
	return err
}
