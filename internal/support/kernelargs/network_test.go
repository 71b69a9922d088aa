package kernelargs

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func parse(t *testing.T, line string) (Network, []Word) {
	t.Helper()
	words, err := Split(line)
	check.NoError(t, err)
	return ParseNetwork(words)
}

func follow(t *testing.T, line string) *Network {
	t.Helper()
	n, _ := parse(t, line)
	check.NoError(t, errors.Join(n.Ignored...))
	return &n
}

func TestOtherWordsAreLeft(t *testing.T) {
	_, rest := parse(t, `quiet ip=dhcp root="LABEL=a b" rd.net.timeout.dhcp=9 ip6=off rd.neednet=1 -- ip=x`)
	check.DeepEqual(t, rest, []Word{"quiet", `root="LABEL=a b"`, "rd.neednet=1"})
}

func TestDevicesByTheirAddresses(t *testing.T) {
	const mac, guid = "52:54:00:00:00:0a", "00:02:c9:03:00:a1:b2:c1"
	for line, want := range map[string]string{
		"ip=::::n1:BOOTIF:dhcp BOOTIF=01-52-54-00-00-00-0A":                      mac,
		"BOOTIF=52:54:00:00:00:0a ip=BOOTIF:dhcp":                                mac,
		"ip=52-54-00-00-00-0a:dhcp":                                              mac,
		"ip=enx52540000000a:single-dhcp":                                         mac,
		"ip=dhcp bootdev=net ifname=net:" + mac:                                  mac,
		"nfsaddrs=10.0.0.1:::::BOOTIF BOOTIF=20-00-02-c9-03-00-a1-b2-c1":         guid,
		"ip=10.0.0.1:::::a ifname=a:80:00:00:48:fe:80:00:00:00:00:00:00:" + guid: guid,
		"ip=eth0:dhcp:9000:" + mac:                                               "",
	} {
		n := follow(t, line)
		check.That(t, len(n.IPs) == 1 && n.AddrOf(n.IPs[0].Device).String() == want, "%s: got %+v", line, n)
		check.Equal(t, n.IsIPoIB(n.IPs[0].Device), want == guid)
	}
	check.Equal(t, follow(t, "ip=eth0:dhcp::"+mac).IPs[0].MAC.String(), mac)
	check.Equal(t, follow(t, "rd.bootif=0 BOOTIF=01-52-54-00-00-00-0a").BootAddr.String(), "")
}

func TestOtherSpellingsOfAnAddress(t *testing.T) {
	for line, same := range map[string]string{
		"ip=eth0:dhcp::":     "ip=eth0:dhcp",
		"ip=eth0:dhcp:9000:": "ip=eth0:dhcp:9000",
		"ip=:::::all:dhcp":   "ip=dhcp",
		"ip=ens3":            "ip=ens3:dhcp",
		"ip=10.0.0.5 netmask=255.255.255.0 gateway=10.0.0.1 ksdevice=bootif": "ip=10.0.0.5::10.0.0.1:24",
		"ip=10.0.0.5:::16 netmask=255.255.255.0 gateway=10.0.0.1":            "ip=10.0.0.5/16",
	} {
		check.Equal(t, fmt.Sprint(follow(t, line).IPs), fmt.Sprint(follow(t, same).IPs))
	}
}

func TestLinksComeAfterWhatTheyLieOn(t *testing.T) {
	n := follow(t, "bridge=br1:vlan0005 vlan=vlan0005:b bond=b:x bond=b:eth2,eth3:mode=1,arp_ip_target=10.0.0.1;::2:9000 "+
		"bond vlan=eth4.4094:eth4 bond=c:eth5::2000")
	check.DeepEqual(t, n.Links, []Link{
		{Bond, "b", []string{"eth2", "eth3"}, 0, []Option{{"mode", "1"}, {"arp_ip_target", "10.0.0.1;::2"}}, 9000},
		{VLAN, "vlan0005", []string{"b"}, 5, nil, 0},
		{Bridge, "br1", []string{"vlan0005"}, 0, nil, 0},
		{Bond, "bond0", []string{"eth0", "eth1"}, 0, nil, 0},
		{VLAN, "eth4.4094", []string{"eth4"}, 4094, nil, 0},
		{Bond, "c", []string{"eth5"}, 0, nil, 2000},
	})
}

func TestRoutes(t *testing.T) {
	n := follow(t, "rd.route=10.1.2.3/8:192.0.2.1 rd.route=[2001:db8::/32]:[fe80::1]:eth0 rd.route=10.0.0.0/24::eth1")
	prefix, addr := netip.MustParsePrefix, netip.MustParseAddr
	check.Equal(t, fmt.Sprint(n.Routes), fmt.Sprint([]Route{
		{prefix("10.0.0.0/8"), addr("192.0.2.1"), ""},
		{prefix("2001:db8::/32"), addr("fe80::1"), "eth0"},
		{prefix("10.0.0.0/24"), netip.Addr{}, "eth1"},
	}))
}

func TestWhatAWordWithoutADeviceMeans(t *testing.T) {
	for line, want := range map[string][]string{
		"":                                       {"eth0"},
		"vlan=eth1.5:eth1":                       {"eth0"},
		"vlan=eth0.5:eth0 vlan=eth0.6:eth0":      {"eth0.5", "eth0.6"},
		"vlan=eth0.5:eth0 ip=eth0.5:dhcp":        {"eth0"},
		"bond vlan=vlan5:bond0":                  {"vlan5"},
		"bond vlan=vlan5:bond0 ip=vlan5:dhcp":    {"bond0"},
		"bond ip=bond0:dhcp":                     nil,
		"bond vlan=vlan5:bond0 bridge=br0:vlan5": {"br0"},
	} {
		got := follow(t, line).Tops("eth0", func(device string) bool { return device == "eth0" })
		check.That(t, slices.Equal(got, want), "%s: got %v", line, got)
	}
}

func TestAnIgnoredWordIsNamed(t *testing.T) {
	var many strings.Builder
	for i := range maxLinks + 1 {
		fmt.Fprintf(&many, "bond=b%d:eth0 ", i)
	}
	for line, want := range map[string]string{
		"bond=b:ib0,ib1 ip=b:dhcp":                  "IPoIB",
		"ip=eth0:static":                            "needs an address",
		"ip=ib0:dhcp":                               "IPoIB",
		"ip=dhcp BOOTIF=20-00-02-c9-03-00-a1-b2-c1": "IPoIB",
		"ip=eth0:dhcp6":                             "not supported",
		"ip=ibft":                                   "not supported",
		"ip=BOOTIF:dhcp":                            "no BOOTIF=",
		"BOOTIF=00-00-00-00-00-00-00":               "no interface has",
		"ksdevice=eth1":                             "does not support",
		"vlanid=5":                                  "does not support",
		"ip=10.0.0.5 netmask=x":                     "neither a netmask",
		"BOOTIF=01-zz":                              "not a hardware address",
		"ifname=a:zz ip=a:dhcp":                     "the word that defines a is ignored",
		"team=t:eth0 vlan=t.5:t ip=t.5:dhcp":        "the word that defines t.5 is ignored",
		"vlan=storage:eth0":                         "IFACE.ID",
		"vlan=eth0.4095:eth0":                       "1 to 4094",
		"vlan=eth0.5":                               "IFACE.ID",
		"bond=a:b bond=b:a":                         "b cannot be made first",
		"bond=..:eth0":                              "not the name",
		"bond=a:eth0:../mtu=1":                      "KEY=VALUE",
		"bond=a:eth0::5":                            "not an MTU",
		"rd.route=10.0.0.0/8":                       "GATEWAY",
		"nameserver=a":                              "not an address",
		"rd.net.timeout.dhcp=9":                     "srp.timeout",
		"ib.pkey=ib0.8001":                          "does not support",
		many.String():                               "the limit is",
	} {
		n, rest := parse(t, line)
		check.ErrorHas(t, errors.Join(n.Ignored...), want)
		check.That(t, len(rest)+len(n.IPs) == 0 && n.LostAddress == strings.Contains(line, "ip="), "%s: got %+v", line, n)
	}
}

func TestABadWordLeavesTheAddressThatDoesNotNeedIt(t *testing.T) {
	for line, device := range map[string]string{
		"ip=dhcp bootdev=ens3":                               "",
		"ip=dhcp bootdev=bootif BOOTIF=01-52-54-00-00-00-03": "",
		"ip=dhcp bootdev=BOOTIF":                             "",
		"ip=dhcp bootdev=ib0":                                "",
		"ip=eth0:dhcp vlan=eth0:100":                         "eth0",
	} {
		n, _ := parse(t, line)
		check.That(t, len(n.Ignored) == 1 && len(n.IPs) == 1 && n.IPs[0].Device == device, "%s: got %+v", line, n)
	}
}

func TestABondOptionMayEndInAHardwareAddress(t *testing.T) {
	for suffix, mtu := range map[string]int{"": 0, ":9000": 9000} {
		l := follow(t, "bond=b:eth0:ad_actor_system=02:00:00:00:00:01"+suffix).Links[0]
		check.That(t, l.Options[0].Value == "02:00:00:00:00:01" && l.MTU == mtu, "got %+v", l)
	}
}

func FuzzNetwork(f *testing.F) {
	f.Add("bond=b:a,c:mode=1:9000 vlan=b.5:b ip=b.5:dhcp ifname=a:52:54:00:00:00:0a rd.route=[::/0]:[::1]:b BOOTIF=0")
	f.Fuzz(func(t *testing.T, line string) {
		words, _ := Split(line)
		n, _ := ParseNetwork(words)
		for i, l := range n.Links {
			check.NoError(t, checkInterface(l.Name))
			check.That(t, !slices.ContainsFunc(n.Links[i:], l.liesOn), "%s comes before what it lies on", l.Name)
		}
	})
}
