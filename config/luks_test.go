package config

import (
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func loadMount(t *testing.T, keys string) (Config, error) {
	return loadText(t, "c.yaml", "targets: [{name: t, address: 0000000000000a00}]\nmounts: [{path: /a, "+keys+"}]")
}

func TestContainers(t *testing.T) {
	const uuid = "0a1b2c3d-0000-4000-8000-00000000cafe"
	lun := func(n uint64) Source { return Source{Value: "t", LUN: n} }
	for keys, want := range map[string][]Container{
		"source: t/1, fsck: yes":                              nil,
		"source: t/1, key-file: /k":                           {{lun(1), "", "/k"}},
		"source: t/1, LUKS: {name: n, key_file: /k}":          {{lun(1), "n", "/k"}},
		"source: /dev/mapper/luks-" + uuid + ", key_file: /k": {{Source{Kind: "UUID", Value: uuid}, "luks-" + uuid, "/k"}},
		"source: /dev/vg/lv, luks: [t/1, {source: t/2, name: n, key_file: /2}], key_file: /k": {
			{lun(1), "", "/k"}, {lun(2), "n", "/2"},
		},
	} {
		c, err := loadMount(t, keys)
		check.NoError(t, err)
		check.DeepEqual(t, c.Mounts[0].Containers(), want)
		check.Equal(t, c.Mounts[0].Fsck, want == nil)
	}
	c, err := loadMount(t, "source: /dev/vg/lv, luks: /dev/sdb, key_file: beside")
	check.NoError(t, err)
	check.That(t, filepath.IsAbs(c.Mounts[0].Containers()[0].KeyFile) && len(c.Warnings) == 1, "got %+v", c)
}

func TestContainersThatAreRefused(t *testing.T) {
	for keys, want := range map[string]string{
		"source: t/1, luks: t/2":                                    "key_file is missing for the container t/2",
		"source: t/1, luks: true, key_file: /k":                     `"true" is not`,
		"source: t/1, key_file: none":                               "asks for no passphrase",
		"source: t/1, key_file: /k, luks: u/1":                      `no target has the name "u"`,
		"source: t/1, key_file: /k, luks: {name: -x}":               "is not a name for /dev/mapper",
		"source: t/1, key_file: /k, luks: {name: a/b}":              "is not a name for /dev/mapper",
		"source: t/1, key_file: /k, luks: [{name: n}, {name: n}]":   "another container has the name n",
		"source: /dev/mapper/n, key_file: /k, luks: {name: n}":      "source is missing for the container n",
		"source: t/1, luks: {source: t/1, passphrase: open sesame}": "there is no such key",
	} {
		_, err := loadMount(t, keys)
		check.ErrorHas(t, err, want)
	}
}
