//go:build lab

package lab

import (
	"io"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	// vlanTarget is the target on VLAN 100, where nothing untagged reaches it.
	vlanTarget = "198.51.100.2:5555"
	// onABond has the node's address on that VLAN, on a bond of both cards.
	onABond = "ifname=left:52:54:00:00:00:04 bond=bond0:left,eth1:miimon=100,mode=active-backup vlan=bond0.100:bond0 " +
		"ip=198.51.100.4:::255.255.255.0:node:bond0.100:none:9000 srp.target=" + vlanTarget
)

func networkImage(t *testing.T) string {
	return image(t, "-m", "bonding", "-m", "8021q", "-m", "bridge")
}

func serveVLAN(t *testing.T) {
	t.Helper()
	acl := portGroup + "/acls/198.51.100.2"
	on(t, "target", "modprobe -d "+targetCache(t)+`/kernel 8021q
		ip link add link eth0 name eth0.100 up type vlan id 100; ip addr add 198.51.100.2/24 dev eth0.100
		mkdir -p `+acl+"/lun_0; ln -s "+portGroup+"/lun/lun_0 "+acl+"/lun_0/lun")
	t.Cleanup(func() {
		on(t, "target", "rm "+acl+"/lun_0/lun; rmdir "+acl+"/lun_0 "+acl+"; ip link delete eth0.100")
	})
}

// twoCards returns the options that give the node a second network card and a monitor.
func twoCards(t *testing.T) []string {
	t.Helper()
	run(t, "sh", "-ec", "ip tuntap add tap-node2 mode tap; ip link set tap-node2 mtu 9000 master lab0 up")
	t.Cleanup(func() { run(t, "ip", "link", "delete", "tap-node2") })
	return []string{
		"-netdev", "tap,id=second,ifname=tap-node2,script=no,downscript=no",
		"-device", "virtio-net-pci,netdev=second,mac=52:54:00:00:01:04,romfile=",
		"-monitor", "unix:monitor,server,nowait",
	}
}

// pullFirstCable needs the monitor of twoCards.
func pullFirstCable(t *testing.T) {
	t.Helper()
	monitor, err := new(net.Dialer).DialContext(t.Context(), "unix", filepath.Join(shared, "monitor"))
	check.NoError(t, err)
	t.Cleanup(func() { _ = monitor.Close() })
	_, err = io.WriteString(monitor, "set_link net off\n")
	check.NoError(t, err)
}

// outlastTheCable needs the root after the bond has changed to its other member.
const outlastTheCable = `bond=/sys/class/net/bond0/bonding; first=$(cat $bond/active_slave)
	echo members $(wc -w <$bond/slaves) mtu $(cat /sys/class/net/bond0.100/mtu) PULL $first
	while [ "$(cat $bond/active_slave)" = $first ]; do sleep 0.1; done
	sync; echo 3 >/proc/sys/vm/drop_caches; cat /bin/srpinit >/dev/null
	`

func TestBootOnAVLANOnABond(t *testing.T) {
	serveVLAN(t)
	for name, option := range map[string]string{"userspace": "", "kernel": "srp.rxe=bond0.100 "} {
		t.Run(name, func(t *testing.T) {
			token := storeRoot(t, outlastTheCable+"/bin/srpinit status --check")
			n := powerOn(t, networkImage(t), option+onABond+nodeRoot, twoCards(t)...)
			n.Expect("REAL INIT", "members 2 mtu 9000 PULL left")
			pullFirstCable(t)
			n.Expect(lun0WWID, `Health: \S*ok`)
			n.WantPowerOff()
			wantCleanLUN(t, smallRoot, token)
		})
	}
}

// networkd has a file for every card, which would take them out of the bond.
func TestBootDebianOnABond(t *testing.T) {
	serveVLAN(t)
	token := storeDebian(t, vlanTarget, "udevadm settle\n"+outlastTheCable)
	n := powerOn(t, networkImage(t), onABond+nodeRoot+" systemd.show_status=error", twoCards(t)...)
	n.Expect("switching root", "members 2 mtu 9000 PULL")
	pullFirstCable(t)
	n.Expect(`(\bactive\s+){3}`, `Health: \S*ok`)
	n.WantPowerOff()
	wantCleanLUN(t, debianRoot, token)
}

// The lease is for the second card, and the line has words of other tools that the boot does not need.
func TestBootOnThePXEInterface(t *testing.T) {
	token := storeRoot(t, "hostname; ip -o -4 address show; ip route")
	labtest.ServeDHCP(t, "--dhcp-host=52:54:00:00:01:04,192.0.2.5")
	n := powerOn(t, image(t), "ip=::::n1:BOOTIF:dhcp BOOTIF=01-52-54-00-00-01-04 ip=ib0:dhcp srp.hca=mlx4_0 "+
		"rd.route=203.0.113.0/24:192.0.2.2 srp.target="+openTarget+" rw root=/dev/disk/by-id/wwn-0x"+
		strings.TrimPrefix(lun0WWID, "naa.")+"-part1", twoCards(t)...)
	n.Expect("ignoring srp.hca", "ignoring ip=ib0:dhcp", "REAL INIT", `n1\s`, "eth1 +inet 192.0.2.5/",
		"203.0.113.0/24 via 192.0.2.2 dev eth1")
	n.WantPowerOff()
	wantCleanLUN(t, smallRoot, token)
}

func TestBootLeasesOnTheAdapterIfItsVLANFails(t *testing.T) {
	labtest.ServeDHCP(t)
	for name, initramfs := range map[string]string{"no lease": networkImage(t), "no module": image(t)} {
		t.Run(name, func(t *testing.T) {
			token := storeRoot(t, "ip -o -4 address show")
			n := powerOn(t, initramfs, "vlan=eth0.5:eth0 ip=dhcp srp.target="+openTarget+nodeRoot)
			n.Expect("REAL INIT", "eth0 +inet 192.0.2.4/")
			n.WantPowerOff()
			wantCleanLUN(t, smallRoot, token)
		})
	}
}

func TestBootLeasesOnABridge(t *testing.T) {
	token := storeRoot(t, "ip -o -4 address show; cat /sys/class/net/eth0/mtu")
	labtest.ServeDHCP(t)
	n := powerOn(t, networkImage(t), "bridge=br0:eth0,eth7 ip=dhcp srp.target="+openTarget+nodeRoot)
	n.Expect("br0 lacks a member", "REAL INIT", "br0 +inet 192.0.2.4/", `\n9000`)
	n.WantPowerOff()
	wantCleanLUN(t, smallRoot, token)
}
