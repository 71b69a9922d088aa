package config_test

import (
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestNamesAsToolsPrintThem(t *testing.T) {
	guid := config.Target{Form: config.FormIOCGUID, IOCGUID: 0x0005ad0000aa0009}
	port := config.Target{Form: config.FormIOCGUID, DGID: dgid}
	for input, want := range map[string]config.Target{
		"eui.0005AD0000AA0009": guid, // COMSTAR
		"EUI.0005ad0000aa0009": guid,
		"naa.0005ad0000aa0009": guid,
		"ib.0005ad0000aa0009":  guid,
		"0005:ad00:00aa:0009":  guid, // LIO's configfs
		"0x0005ad0000aa0009":   guid, // ibstat
		"0x5ad0000aa0009":      guid, // ibnetdiscover

		gid:         port, // ibsrpdm
		"ib." + gid: port, // targetcli
		"0x" + gid:  port, // LIO's configfs
		"fe80:0000:0000:0000:0005:ad00:00aa:0009": port, // SCST
		"fe80::5:ad00:aa:9":                       port, // saquery
		"fe80000000000000:0005ad0000aa0009":       port,

		// These were hosts in the first release, and stay so.
		"eui.0005AD0000AA0009:5555": {Form: config.FormHost, Host: "eui.0005AD0000AA0009", Port: 5555},
		"ib.storage:5555":           {Form: config.FormHost, Host: "ib.storage", Port: 5555},
		"0005ad0000aa0009:5555":     {Form: config.FormHost, Host: "0005ad0000aa0009", Port: 5555},
	} {
		for _, pasted := range []string{input, " " + input + "\r\n"} {
			got, err := config.ParseTarget(pasted)
			check.NoError(t, err)
			check.DeepEqual(t, got, want)
		}
	}
}

func TestNamesInsideALine(t *testing.T) {
	const ids = "id_ext=SRP.T10:0000000000000001,ioc_guid=eui.0000000000000002"
	got, err := config.ParseTarget(ids + ",service_id=3,dgid=ib." + gid)
	check.NoError(t, err)
	check.That(t, got.IDExt == 1 && got.IOCGUID == 2 && got.DGID == dgid, "got %+v", got)
}

func TestUnusableNameSaysWhy(t *testing.T) {
	for input, want := range map[string]string{
		"eui.0005AD0000AA000":                  "neither a GUID of 16 hex digits nor a GID",
		"eui.0005AD0000AA000O":                 "neither a GUID of 16 hex digits nor a GID",
		"005ad0000aa0009":                      "it has 15 hex digits",
		"0x" + gid[1:]:                         "it has 31 hex digits",
		"SRP.T10:0005ad0000aa0009":             "only an id_ext",
		"naa.60014055b1ab00100000000000000000": "a disk's WWID",
		"ib.00000000000000000000ffffc0000202":  "write 192.0.2.2:PORT",
		"ib.fe800000000000000000000000000000":  "names no port",
		"ib_srpt_target_0":                     "not known on the fabric",
		"2001:db8::5:ad00:aa:9":                "needs all its 32 hex digits",
		"ib.example.org":                       "write ib.example.org:PORT",
	} {
		_, err := config.ParseTarget(input)
		check.ErrorHas(t, err, want)
	}
}
