package config_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

const gid = "fe800000000000000005ad0000aa0009"

var dgid = mad.GID(netip.MustParseAddr("fe80::5:ad00:aa:9").As16())

var spellings = []struct {
	inputs []string
	want   config.Target
}{
	{
		[]string{"192.0.2.2:5555", " 192.0.2.2:5555\r\n", "[::ffff:192.0.2.2]:05555"},
		config.Target{Form: config.FormHost, Host: "192.0.2.2", Port: 5555},
	},
	{[]string{"[2001:DB8:0::2]:1"}, config.Target{Form: config.FormHost, Host: "2001:db8::2", Port: 1}},
	{[]string{"[fe80::2%eth0.7]:1"}, config.Target{Form: config.FormHost, Host: "fe80::2%eth0.7", Port: 1}},
	{[]string{"array-1.example:65535"}, config.Target{Form: config.FormHost, Host: "array-1.example", Port: 65535}},
	{
		[]string{"505400fffe000002", "0X505400FFFE000002", "5054:00ff:fe00:0002", "50:54:00:ff:fe:00:00:02"},
		config.Target{Form: config.FormIOCGUID, IOCGUID: 0x505400fffe000002},
	},
	{
		[]string{
			"id_ext=20030003BAAB12CD,ioc_guid=0005ad0000aa0007,dgid=" + gid +
				",pkey=ffff,service_id=0000000000000066,io_class=ff00,max_sect=8",
			"IO_CLASS=FF, max_sect=1, id_ext = 0x20030003baab12cd\r\n" +
				"ioc_guid=5ad0000aa0007,dgid=fe80:0000:0000:0000:0005:ad00:00aa:0009,pkey=0xFFFF,service_id=66,max_sect=8,\r\n",
		},
		config.Target{
			Form: config.FormAddTarget, IDExt: 0x20030003baab12cd, IOCGUID: 0x0005ad0000aa0007, DGID: dgid, PKey: 0xffff,
			ServiceID: 0x66, Class: ioc.ClassOldSRP, Options: map[string]int{"max_sect": 8},
		},
	},
	{
		[]string{
			",id_ext=0x505400fffe0a0b0c,initiator_ext=fe80000000000000,ioc_guid=0x505400fffe0a0b0d,src=192.0.2.3," +
				"dest=192.0.2.2:5555,",
		},
		config.Target{
			Form: config.FormAddTarget, IDExt: 0x505400fffe0a0b0c, IOCGUID: 0x505400fffe0a0b0d, Class: ioc.ClassSRP,
			InitiatorExt: new(ioc.Extension(0xfe80000000000000)), Source: netip.MustParseAddr("192.0.2.3"), Host: "192.0.2.2",
			Port: 5555,
		},
	},
	{
		[]string{
			"id_ext=1,ioc_guid=2,src=[2001:db8::3]:0,dest=[2001:db8::2]:1",
			"id_ext=1,ioc_guid=2,src=2001:db8::3,dest=[2001:db8::2]:1",
		},
		config.Target{
			Form: config.FormAddTarget, IDExt: 1, IOCGUID: 2, Class: ioc.ClassSRP, Source: netip.MustParseAddr("2001:db8::3"),
			Host: "2001:db8::2", Port: 1,
		},
	},
	{
		[]string{
			"ib_srp::::" + gid + "::0000000000000066::0000000000000001:0000000000000002", "IB_SRP::::" + gid + "::66:0:1:2\n",
		},
		config.Target{
			Form: config.FormRootPath, DGID: dgid, ServiceID: 0x66, IDExt: 1, IOCGUID: 2, Class: ioc.ClassSRP, LUNs: []uint64{0},
		},
	},
	{
		[]string{"ib_srp:" + gid + ":0000000000000003:0000000000000004:" + gid + ":8001:66:10-2:1:2"},
		config.Target{
			Form: config.FormRootPath, SGID: dgid, InitiatorExt: new(ioc.Extension(3)), InitiatorGUID: 4, DGID: dgid,
			PKey:      0x8001,
			ServiceID: 0x66, LUNs: []uint64{0x0002_0010}, IDExt: 1, IOCGUID: 2, Class: ioc.ClassSRP,
		},
	},
}

func TestSpellingsOfOneTargetAgree(t *testing.T) {
	for _, tc := range spellings {
		for _, input := range tc.inputs {
			got, err := config.ParseTarget(input)
			check.NoError(t, err)
			check.DeepEqual(t, got, tc.want)
		}
	}
}

func TestBadTargetNamesTheCause(t *testing.T) {
	const ids = "id_ext=1,ioc_guid=2,"
	for input, want := range map[string]string{
		"":                                     "neither an IP address nor a host name",
		"192.0.2.2":                            "write 192.0.2.2:PORT",
		"192.0.2.2:PORT":                       `the port "PORT" is not a number`,
		"192.0.2.2:65536":                      "from 1 to 65535",
		"192.0.2.256:1":                        "neither an IP address nor a host name",
		"0.0.0.0:1":                            "not the address of one host",
		"2001:db8::2:5555":                     "needs brackets",
		"ho\x1bst:1":                           `"ho\x1bst"`,
		ids:                                    "dest or dgid is missing",
		"ioc_guid=2,dest=h:1":                  "id_ext is missing",
		ids + "dgid=" + gid:                    "service_id is missing",
		ids + "dgid=" + gid[1:]:                "32 hex digits",
		ids + "dest=h:1,dgid=" + gid:           "exclude each other",
		ids + "dest=h:1\nid_ext=3":             "id_ext has two values",
		ids + "dest=h:1,speed=9":               `key "speed": add_target has no such key`,
		ids + "dest=h:1,max_sect=0x10":         "not a decimal number",
		ids + "dest=h:1,tl_retry_count=8":      "from 2 to 7",
		ids + "dest=h:1,io_class=0200":         "0100 and ff00",
		ids + "dest=h:1,pkey=8000":             "names no partition",
		"id_ext=" + gid[:17]:                   "up to 16 digits",
		"id_ext=2:c903:bbb:21":                 "not a hex number",
		"ib_srp:::":                            "it has 3 fields",
		"ib_srp::::::66::1:2":                  "DGID is empty",
		"ib_srp::::" + gid + "::6:1-2-3-4-5::": "at most four levels",
		strings.Repeat("a", 5000):              "the limit is 4096",
	} {
		_, err := config.ParseTarget(input)
		check.ErrorHas(t, err, want)
	}
}

func FuzzParseTarget(f *testing.F) {
	for _, tc := range spellings {
		f.Add(tc.inputs[0])
	}
	f.Fuzz(func(t *testing.T, input string) {
		got, err := config.ParseTarget(input)
		text := got.Host
		if err != nil {
			text = err.Error()
		}
		check.That(t, wire.Printable(text) == text && (err == nil) == (got.Form != 0), "got %+v, %q", got, text)
	})
}
