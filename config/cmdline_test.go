package config

import (
	"encoding/hex"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/ioc"
)

const fullCmdline = `BOOT_IMAGE=/vmlinuz quiet ro srp.target=192.0.2.2:5555 ` +
	`"SRP.Target=id_ext=1, ioc_guid=2, dest=h:1" srp.timeout=30 srp.rxe=eth0 ` +
	`root=/dev/sda1 root=LABEL="my root" rootfstype=ext4 rootflags=noatime rw init=/bin/sh BOOTIF=01-52-54-00-00-00-0A ` +
	`ip=dhcp -- ro "` + "\n"

func TestCmdline(t *testing.T) {
	c, err := ParseCmdline(fullCmdline)
	check.NoError(t, err)
	check.DeepEqual(t, c.Target.Addresses, []string{"192.0.2.2:5555", "id_ext=1, ioc_guid=2, dest=h:1"})
	check.Equal(t, c.Root, Mount{Source: Source{Kind: "LABEL", Value: "my root"}, Type: "ext4", Options: "rw,noatime"})
	check.Equal(t, fmt.Sprintln(c.Target.Frontend, c.Init, c.BootMAC, c.RXE, c.Set, len(c.IPs)),
		"kernel /bin/sh 52:54:00:00:00:0a [eth0] [timeout=30s] 1\n")
	c, err = ParseCmdline("root=/dev/disk/by-partuuid/0a1b2c3d-01")
	check.That(t, err == nil && c.Root.Source.String() == "PARTUUID=0a1b2c3d-01" && c.Root.Options == "ro",
		"got %+v, %v", c, err)
}

func TestBootMACIsNotChecked(t *testing.T) {
	for value, want := range map[string]string{"01-ZZ": "zz", "20-00-02-c9-03-00-a1-b2-c1": "20:00:02:c9:03:00:a1:b2:c1"} {
		c, err := ParseCmdline("BOOTIF=" + value)
		check.NoError(t, err)
		check.Equal(t, c.BootMAC, want)
	}
}

func TestRootAsOtherInitramfsesTakeIt(t *testing.T) {
	for line, want := range map[string]string{
		"root=/dev/disk/by-id/wwn-0x6001-part2":   "WWID=0x6001-part2  ro",
		"root=/dev/disk/by-id/scsi-36001 rw=1":    "WWID=36001  ro",
		`root=/dev/disk/by-label/my\x20root "rw"`: "LABEL=my root  rw",
		"root=LABEL=a rootfstype=ext4,xfs":        "LABEL=a  ro",
	} {
		c, err := ParseCmdline(line + " netroot=ib_srp::::fe800000000000000000000000000006::7:10:3:4")
		got := fmt.Sprint(c.Root.Source, " ", c.Root.Type, " ", c.Root.Options)
		check.That(t, err == nil && got == want && len(c.Target.Paths) == 1,
			"%s: got %q and %d paths, %v", line, got, len(c.Target.Paths), err)
	}
}

func TestIP(t *testing.T) {
	prefix, addr := netip.MustParsePrefix, netip.MustParseAddr
	for text, want := range map[string]IP{
		"off":               {},
		"DHCP":              {DHCP: true},
		"eth1:dhcp":         {DHCP: true, Device: "eth1"},
		"eth1:dhcp:9000":    {DHCP: true, Device: "eth1", MTU: 9000},
		":::::eth1:dhcp":    {DHCP: true, Device: "eth1"},
		"::::n1":            {DHCP: true, Hostname: "n1"},
		"10.1.2.3":          {Address: prefix("10.1.2.3/8")},
		"eth1":              {DHCP: true, Device: "eth1"},
		"dhcp,dhcp6":        {DHCP: true},
		"0.0.0.0::::::dhcp": {DHCP: true},
		"10.1.2.3/20":       {Address: prefix("10.1.2.3/20")},
		"10.1.2.3:10.9.9.9:10.1.2.1:255.255.255.0:n1:eth0:off:10.0.0.1:10.0.0.2:10.0.0.3": {
			Address: prefix("10.1.2.3/24"), Gateway: addr("10.1.2.1"), Hostname: "n1", Device: "eth0",
			DNS: []netip.Addr{addr("10.0.0.1"), addr("10.0.0.2")},
		},
		"[2001:db8::4]::[fe80::1]:48::eth0:none:9000": {
			Address: prefix("2001:db8::4/48"), Gateway: addr("fe80::1"), Device: "eth0", MTU: 9000,
		},
	} {
		got, err := parseIP(text)
		check.That(t, err == nil && fmt.Sprint(got) == fmt.Sprint(want), "%s: got %+v, %v", text, got, err)
	}
}

func TestBadCmdlineNamesTheWord(t *testing.T) {
	for line, want := range map[string]string{
		`a="`:                                 "quote",
		"srp.target=h":                        "srp.target: ",
		"srp.target":                          "srp.target: ",
		"srp.taget=h:1":                       `no tunable "taget"`,
		"srp.timeout=soon":                    "timeout: ",
		"root=nonsense":                       "root: ",
		"ip=10.1.2":                           "not an address",
		"ip=10.1.2.3:::255.0.255.0":           "neither a netmask",
		"ip=10.1.2.3:::33":                    "neither a netmask",
		"ip=10.1.2.3::::::rarp":               "method",
		"ip=10.1.2.3::[::1]":                  "not a gateway",
		"ip=2001:db8::4::::::::":              "brackets",
		"srp.rxe=":                            "interface",
		"srp.frontend=socket":                 "block devices",
		"ip=eth0:dhcp:9000:52:54:00:00:00:04": "MAC address",
		strings.Repeat("a", 1<<20):            "limit",
	} {
		_, err := ParseCmdline(line)
		check.ErrorHas(t, err, want)
	}
}

// table is laid out as iPXE's: LUN 0x10, and P_Key 8001.
func table(t testing.TB) []byte {
	b, err := hex.DecodeString("73424654880000000100" + "46454e535953" + "6950584500000000" + strings.Repeat("00", 12) +
		"300038005800000000000000" + "0010000000000000" +
		"11111111111111112222222222222222" + "33333333333333334444444444444444" + "fe800000000000000000000000000005" +
		"fe800000000000000000000000000006" + "0000000000000007" + "0180000000000000")
	check.NoError(t, err)
	return summed(b)
}

func summed(b []byte) []byte {
	var sum byte
	for _, x := range b {
		sum += x
	}
	b[9] -= sum
	return b
}

func TestSBFT(t *testing.T) {
	b := table(t)
	path, err := RootPathOfSBFT(b)
	check.NoError(t, err)
	got, err := ParseTarget(path)
	check.NoError(t, err)
	check.DeepEqual(t, got, Target{
		Form: FormRootPath, SGID: netip.MustParseAddr("fe80::5").As16(), DGID: netip.MustParseAddr("fe80::6").As16(),
		ServiceID: 7, PKey: 0x8001, LUNs: []uint64{16}, Class: ioc.ClassSRP,
		InitiatorExt: new(ioc.Extension(0x1111111111111111)), InitiatorGUID: 0x2222222222222222, IDExt: 0x3333333333333333,
		IOCGUID: 0x4444444444444444,
	})
	for n := range b {
		_, err := RootPathOfSBFT(b[:n])
		check.That(t, err != nil, "the first %d bytes pass", n)
		damaged := slices.Clone(b)
		damaged[n]++
		_, err = RootPathOfSBFT(damaged)
		check.That(t, err != nil, "a change of byte %d passes", n)
	}
	b[40] = 0
	_, err = RootPathOfSBFT(summed(b))
	check.ErrorHas(t, err, "InfiniBand subtable")
}

func FuzzBootInput(f *testing.F) {
	f.Add(fullCmdline+"ip=[::2]::[::1]:64:a:b:off:1500", table(f))
	f.Fuzz(func(t *testing.T, line string, b []byte) {
		if _, err := ParseCmdline(line); err != nil {
			check.ErrorHas(t, err, "the kernel command line")
		}
		if len(b) > 9 {
			if path, err := RootPathOfSBFT(summed(b)); err == nil {
				_, err = ParseTarget(path)
				check.NoError(t, err)
			}
		}
	})
}
