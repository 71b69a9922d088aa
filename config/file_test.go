package config

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

func loadText(t testing.TB, name, text string, set ...string) (Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	check.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return Load(Sources{File: path, Set: set})
}

func TestFormatsAndSavedFormsAgree(t *testing.T) {
	keys := regexp.MustCompile(`\b(timeout|initiator_ext|mad|targets|address|mounts|path|ioc_guid)\b`)
	for _, name := range []string{"sample.yaml", "sample.toml", "sample.json"} {
		b, err := os.ReadFile("testdata/" + name)
		check.NoError(t, err)
		clean := string(b)
		for _, text := range []string{
			clean, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), strings.TrimSpace(clean),
			keys.ReplaceAllStringFunc(clean, strings.ToUpper),
		} {
			c, err := loadText(t, "ma config é "+strings.ToUpper(name), text)
			check.NoError(t, err)
			check.That(t, c.Timeout == 45*time.Second && c.Identity.Ext == 0x0002000000001234 && c.MAD.Attempts == 5 &&
				len(c.Warnings) == 0, "%s: got %+v", name, c)
			check.DeepEqual(t, c.Targets, []Entry{{
				Name: "scratch", Addresses: []string{"192.0.2.2:5555", "505400e000000002"}, Frontend: "auto", LUNs: []uint64{0, 1},
				IDExt: new(ioc.Extension(0x10)), PKey: 0x8001,
				Paths: []Target{{Form: FormHost, Host: "192.0.2.2", Port: 5555}, {Form: FormIOCGUID, IOCGUID: 0x505400e000000002}},
			}})
			check.DeepEqual(t, c.Mounts, []Mount{
				{Source: Source{Value: "scratch", LUN: 1, Partition: 2}, Path: "/mnt/données du labo", Options: "noatime"},
				{Source: Source{Kind: "LABEL", Value: "été 1"}, Path: "/srv", Type: "ext4", Optional: true},
			})
			check.DeepEqual(t, c.Rules, Rules{
				{
					Allow: true, IOCGUID: new(mad.GUID(0x0002c90300a1b2c0)), Options: []string{"queue_size=128"},
					Origin: c.Rules[0].Origin,
				},
			})
		}
	}
}

func TestExampleLoads(t *testing.T) {
	c, err := Load(Sources{File: "../packaging/config.example.yaml"})
	check.That(t, err == nil && len(c.Targets) == 2 && len(c.Mounts) == 2, "got %+v, %v", c, err)
}

func TestUnquotedIDsKeepTheirValue(t *testing.T) {
	for id, want := range map[string]mad.GUID{
		"0002000000001234":        0x0002000000001234,
		"505400e000000002":        0x505400e000000002,
		"1234567890123456":        0x1234567890123456,
		"0x0002C9030BBB0021":      0x0002c9030bbb0021,
		"00:02:00:00:00:00:12:34": 0x0002000000001234,
		"0b10":                    0xb10,
		"1e10":                    0x1e10,
	} {
		c, err := loadText(t, "c.yaml", "initiator:\n  guid: "+id)
		check.NoError(t, err)
		check.Equal(t, c.Identity.GUID, want)
	}
}

func TestFileYieldsToEnvironmentAndSet(t *testing.T) {
	t.Setenv("SRPINIT_QUEUE_DEPTH", "2")
	c, err := loadText(t, "c.yaml", "queue_depth: 1\nmad.attempts: 1\npath:\n  retry_count: 264\nrun_dir: run",
		"mad.attempts=3")
	check.NoError(t, err)
	check.That(t, c.Session.QueueDepth == 2 && c.MAD.Attempts == 3 && c.CM.RetryCount == 7, "got %+v", c)
	check.Equal(t, c.Warnings[0],
		filepath.Dir(c.Service.RunDir)+"/c.yaml:4: path.retry_count: 264 is out of range, so it is 7")
}

func TestAliasesAndMerges(t *testing.T) {
	c, err := loadText(t, "c.yaml",
		"---\ntargets:\n- &a {name: a, address: 'h:1', read_only: yes}\n- {<<: *a, name: b}\n- h:2\nmounts:\n---\n")
	check.NoError(t, err)
	check.That(t, len(c.Targets) == 3 && c.Targets[1].Name == "b" && c.Targets[1].ReadOnly && c.Targets[2].Name == "h:2",
		"got %+v", c.Targets)
}

func TestOnlyAListEmptiesTheTargets(t *testing.T) {
	for text, stated := range map[string]bool{"": false, "targets:": false, "targets: ~": false, "targets: []": true} {
		c, err := loadText(t, "c.yaml", text)
		check.That(t, err == nil && (c.Targets != nil) == stated, "%q: got %#v, %v", text, c.Targets, err)
	}
}

func TestAPipeIsReadOnlyOnce(t *testing.T) {
	r, w, err := os.Pipe()
	check.NoError(t, err)
	defer r.Close()
	_, err = w.WriteString("d\n")
	check.NoError(t, errors.Join(err, w.Close()))
	pipe := fmt.Sprint("/dev/fd/", r.Fd())
	first, err := Load(Sources{Set: []string{"rules=" + pipe}})
	check.That(t, err == nil && len(first.Rules) == 2 && first.RulesOverridden, "got %+v, %v", first, err)
	second, err := Load(Sources{Set: []string{"rules=" + pipe}, Previous: &first})
	check.NoError(t, err)
	check.DeepEqual(t, second.Rules, first.Rules)
	for _, src := range []Sources{
		{Set: []string{"rules=" + pipe}, Previous: new(Config)}, {File: pipe, Previous: &first},
	} {
		_, err = Load(src)
		check.ErrorHas(t, err, "only at the start")
	}
}

func TestBadFileNamesThePlace(t *testing.T) {
	const target = "targets: [{name: a, address: 'h:1', luns: 1}]\n"
	for _, c := range [][3]string{
		{"c.yaml", "\ntarget: []", "c.yaml:2: target: there is no such key"},
		{"c.yaml", "mad:\n  timeot: 1s", "c.yaml:2: mad.timeot: there is no such key"},
		{"c.yaml", "timeout: [1s]", "c.yaml:1: timeout: it must be a single value"},
		{"c.yaml", "timeout: 30", "timeout: \"30\" is not a duration with a unit"},
		{"c.yaml", "timeout: 1s\nTimeout: 2s", "c.yaml:2: Timeout: the key is given twice"},
		{"c.yaml", "mad.timeout: 1s\nmad: {timeout: 2s}", "given twice"},
		{"c.yaml", "timeout: 1s\n---\ntimeout: 2s", "second document"},
		{"c.yaml", "- a", "c.yaml:1: it must be keys with values"},
		{"c.yaml", "version: 2", "only version 1"},
		{"c.yaml", "\nrules: absent.conf", "c.yaml:2: rules: open /"},
		{"c.yaml", "metrics: 9100", "metrics: "},
		{"c.yaml", "targets:\n- address: [2001:db8::2]:5555", "quote a value"},
		{"c.yaml", "targets:\n- adress: h:1", "c.yaml:2: targets[0].adress: there is no such key; there are: address,"},
		{"c.yaml", "targets:\n- name: a", "targets[0]: address is missing"},
		{"c.yaml", "targets: [{name: a, address: 'h:1'}, {name: A, address: 'h:2'}]", "another target has the name A"},
		{"c.yaml", "targets: [{name: ../a, address: 'h:1'}]", "targets[0].name: "},
		{"c.yaml", target + "mounts: [{source: b/1, path: /a}]", "no target has the name"},
		{"c.yaml", target + "mounts: [{source: a/0, path: /a}]", "leave LUN 0 out"},
		{"c.yaml", target + "mounts: [{source: /srv/disk, path: /a}]", "mounts[0].source: "},
		{"c.yaml", target + "mounts: [{source: a/1, path: a}]", "not an absolute path"},
		{"c.yaml", target + "mounts: [{source: a/1, path: /a, optional: maybe}]", "mounts[0].optional: "},
		{"c.yaml", target + "mounts: [{source: a/1, path: /a}, {source: a/1, path: /a/}]", "another mount has the path /a"},
		{"c.yaml", target + "mounts: [{source: a/1, path: /a, options: 'ro,noauto'}]", "mounts[0].options: noauto"},
		{"c.yaml", "targets: [{name: control, address: 'h:1', frontend: socket}]", "the daemon's own socket"},
		{"c.yaml", "allow: [{ioc_guid: ''}]", "it is empty"},
		{"c.yaml", "allow: [{}]", "write all"},
		{"c.yaml", "targets: [&a {<<: *a}]", "aliases expanded"},
		{
			"c.yaml", "allow: [&a {id_ext: '" + strings.Repeat(" ", 1e5) + "1'}" + strings.Repeat(", *a", 1e5) + "]",
			"aliases expanded",
		},
		{"c.yaml", strings.Repeat("#", 1<<20+1), "limit of 1 MiB"},
		{"c.toml", "initiator_ext = 0x10", "c.toml: initiator_ext: it must be text; quote it"},
		{"c.toml", "\ninitiator_ext = 0002000000001234", "line 2: "},
		{
			"c.json", "{\"targets\": [\n{\"address\": 505400e000000002}]}",
			"c.json:2: targets[0].address: it must be text; quote it",
		},
		{"c.json", "{\"mounts\": [],\n\"mounts\": []}", "c.json:2: mounts: the key is given twice"},
		{"c.json", "{\n\"a\": 1,\n}", "line 3: "},
		{"c.json", "", "unexpected end"},
	} {
		_, err := loadText(t, c[0], c[1])
		check.ErrorHas(t, err, c[2])
		check.ErrorHas(t, err, c[0])
	}
}

func FuzzFile(f *testing.F) {
	names := []string{"sample.yaml", "sample.toml", "sample.json"}
	for i, name := range names {
		b, err := os.ReadFile("testdata/" + name)
		check.NoError(f, err)
		f.Add(uint8(i), string(b))
	}
	f.Fuzz(func(t *testing.T, format uint8, text string) {
		name := names[int(format)%len(names)]
		if c, err := loadText(t, name, text, "rules="); err != nil {
			check.ErrorHas(t, err, name)
		} else {
			load(t, c.Settings...)
		}
	})
}
