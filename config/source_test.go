package config

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestSourceAndRootTakeTheSameNames(t *testing.T) {
	const naa = "60014055b1ab00100000000000000000"
	for text, want := range map[string]Source{
		`uuid="1234-ABCD"`:                          {Kind: "UUID", Value: "1234-ABCD"},
		"a/01":                                      {Value: "a", LUN: 1},
		"scsi-1/2-part3":                            {Value: "scsi-1", LUN: 2, Partition: 3},
		"PARTLABEL=x-part1":                         {Kind: "PARTLABEL", Value: "x-part1"},
		`LABEL=my\x20data`:                          {Kind: "LABEL", Value: "my data"},
		`LABEL=my\040data`:                          {Kind: "LABEL", Value: "my data"},
		`/dev/disk/by-label/my\x20d\xc3\xa9=a`:      {Kind: "LABEL", Value: "my dé=a"},
		"/dev/disk/by-uuid/1234-ABCD/":              {Kind: "UUID", Value: "1234-ABCD"},
		"/dev/disk/by-partlabel/x-part1":            {Kind: "PARTLABEL", Value: "x-part1"},
		"/dev/disk/by-id/srp-naa.6001-part3":        {Kind: "WWID", Value: "naa.6001", Partition: 3},
		"/dev/disk/by-id/scsi-3" + naa:              {Kind: "WWID", Value: "3" + naa},
		"/dev/disk/by-id/wwn-0x" + naa + "-part2":   {Kind: "WWID", Value: "0x" + naa, Partition: 2},
		"/dev/disk/by-id/wwn-" + naa:                {Kind: "WWID", Value: naa},
		"/dev/disk/by-id/scsi-naa." + naa:           {Kind: "WWID", Value: "naa." + naa},
		"wwn-0x" + naa:                              {Kind: "WWID", Value: "0x" + naa},
		"WWID=wwn-0x" + naa:                         {Kind: "WWID", Value: "0x" + naa},
		"WWID=/dev/disk/by-id/scsi-3" + naa:         {Kind: "WWID", Value: "3" + naa},
		"ID=scsi-3" + naa + "-part1":                {Kind: "WWID", Value: "3" + naa, Partition: 1},
		"/dev/disk/by-id/dm-uuid-mpath-3" + naa:     {Kind: "WWID", Value: "3" + naa},
		"/dev/disk/by-id/dm-uuid-part12-mpath-2abc": {Kind: "WWID", Value: "2abc", Partition: 12},
		"/dev/disk/by-id/dm-name-3" + naa + "p2":    {Kind: "WWID", Value: "3" + naa, Partition: 2},
		"/dev/mapper/3" + naa:                       {Kind: "WWID", Value: "3" + naa},
		"/dev/mapper/3" + naa + "-part1":            {Kind: "WWID", Value: "3" + naa, Partition: 1},
		"/dev/mapper/2376138633430616a1":            {Kind: "WWID", Value: "2376138633430616a", Partition: 1},
		"/dev/mapper/mpatha-part1":                  {Kind: "DEVICE", Value: "/dev/mapper/mpatha-part1"},
		"/dev/disk/by-id/scsi-SLIO-ORG_lun0_5b1ab":  {Kind: "DEVICE", Value: "/dev/disk/by-id/scsi-SLIO-ORG_lun0_5b1ab"},
		"/dev/sda1":                                 {Kind: "DEVICE", Value: "/dev/sda1"},
	} {
		c, err := loadText(t, "c.yaml", "targets: [{name: a, address: 'h:1'}, {name: scsi-1, address: 'h:2'}]\n"+
			"mounts: [{source: '"+text+"', path: /a}]", "rules=")
		check.NoError(t, err)
		check.Equal(t, c.Mounts[0].Source, want)
		warned := strings.Contains(strings.Join(c.Warnings, ""), "may be another disk")
		check.That(t, warned == (text == "/dev/sda1"), "%s: the warnings are %q", text, c.Warnings)
		for _, key := range []string{"root=", "root=block:"} {
			line, err := ParseCmdline(key + text)
			check.NoError(t, err)
			check.Equal(t, line.Root.Source, want)
		}
	}
}

func TestBadSources(t *testing.T) {
	for text, want := range map[string]string{
		"ID=": "with a value", "DEVICE=/dev/sda": "with a value", "SOLE=a": "with a value", "=a/1": "with a value",
		"mpatha":                           "a path in /dev",
		"/dev/../etc/passwd":               "a path in /dev",
		"/dev/":                            "a path in /dev",
		"/dev/" + strings.Repeat("a", 300): "a path in /dev",
		"/dev/disk/by-uuid/data":           "not a UUID",
		`/dev/disk/by-label/a\x0ab`:        "control character",
	} {
		_, err := parseSource(text)
		check.ErrorHas(t, err, want)
	}
}
