package config

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// numbered repeats format n times, with the numbers from 0.
func numbered(format string, n int) string {
	var b strings.Builder
	for i := range n {
		fmt.Fprintf(&b, format, i)
	}
	return b.String()
}

// allocated returns how many bytes f allocates in all.
func allocated(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

// The parsers need quadratic time or a deep stack for these files, so they must not get to see them.
func TestCostlyFilesAreRefusedBeforeParsing(t *testing.T) {
	const (
		keys   = "limit of 512 different keys"
		depth  = "limit of 16 levels"
		tables = "limit of 131072 tables and lists"
		tags   = "limit of 256 bytes"
		indent = "limit of 128 columns"
	)
	repeat := strings.Repeat
	for name, c := range map[string]struct{ text, want string }{
		"keys.toml":          {numbered("k%d=1\n", 1e4), "line 513: the file exceeds the " + keys},
		"quoted keys.toml":   {numbered("'k%d'=1\n", 1e4), keys},
		"dotted keys.toml":   {numbered("mad.k%d=1\n", 1e4), keys},
		"inline keys.toml":   {"mad={" + numbered("k%d=1,", 1e4) + "k=1}", keys},
		"tables.toml":        {"k=1\n" + numbered("[t%d]\n", 1e4), keys},
		"array tables.toml":  {numbered("[[t%d]]\n", 1e4), keys},
		"open lists.toml":    {"\na=" + repeat("[", 1e5), "line 2: the nesting exceeds the " + depth},
		"inline tables.toml": {"a=" + repeat("{a=", 1e5) + "1" + repeat("}", 1e5), depth},
		"long key.toml":      {repeat("a.", 1e5) + "a=1", depth},
		"long header.toml":   {"[" + repeat("a.", 1e5) + "a]", depth},
		"many tables.toml":   {"a=[" + repeat("{a.a.a.a.a.a.a=1},", 5e4) + "]", tables},
		"many lists.toml":    {"a=[" + repeat("[],", 3e5) + "]", tables},
		"lists.json":         {"\n" + repeat("[", 1e5), "line 2: the nesting exceeds the " + depth},
		"objects.json":       {repeat(`{"a":`, 9e3) + "1" + repeat("}", 9e3), depth},
		"many tags.yaml":     {numbered("%%TAG !t%d! a\n", 1e4) + "---\n", tags},
		"long tag.yaml":      {"%TAG ! " + repeat("a", 1e4) + "\n---\n[" + repeat("!a ,", 1e4) + "]", tags},
		"dashes.yaml":        {"#\r\n" + repeat("- ", 9e3) + "a\n" + repeat(" #\n#\n\n", 1e3), "line 2: "},
		"dashes, CR.yaml":    {"#\r" + repeat("- ", 9e3) + "a", indent},
		"indented.yaml":      {"a:\n" + repeat(" ", 129) + "b: 1", indent},
	} {
		t.Run(name, func(t *testing.T) {
			var err error
			cost := allocated(func() { _, err = loadText(t, name, c.text) })
			check.ErrorHas(t, err, c.want)
			check.That(t, cost < 16<<20, "refusing the file allocated %d bytes", cost)
		})
	}
}

func TestExpansionIsLimited(t *testing.T) {
	repeat := strings.Repeat
	for text, want := range map[string]string{
		"allow: [&a {? '" + repeat(" ", 1e5) + "pkey' : 1}" + repeat(", *a", 100) + "]": "limit of 8 MiB",
		"allow: [" + repeat("all,", 1<<16+1) + "]":                                      "limit is 65536 rules",
		"targets: [{address: 'h:1', luns: '" + repeat("0,", 1<<16) + "0'}]":             "limit is 65536 LUNs",
	} {
		_, err := loadText(t, "c.yaml", text)
		check.ErrorHas(t, err, want)
	}
}

func TestMountOptionsAreJoinedOnce(t *testing.T) {
	for _, options := range []string{"'" + strings.Repeat("a,", 2000) + "'", "[" + strings.Repeat("a,", 2000) + "]"} {
		text := "mounts:\n- &m {source: LABEL=a, path: /a, options: " + options + "}\n" +
			numbered("- {<<: *m, path: /%d}\n", 50)
		cost := allocated(func() {
			_, err := loadText(t, "c.yaml", text)
			check.NoError(t, err)
		})
		check.That(t, cost < 64<<20, "loading the file allocated %d bytes", cost)
	}
}

func TestLargestFilesLoad(t *testing.T) {
	addresses := "[" + numbered(`"h:1%d",`, 63) + `"h:2"]`
	luns := "[" + numbered("%d,", 63) + "63]"
	inline := `{name = "t%d", address = ` + addresses + ", luns = " + luns + "},\n"
	object := `{"name": "t%d", "address": ` + addresses + `, "luns": ` + luns + "},\n"
	objects := `{"targets": [` + strings.TrimSuffix(numbered(object, 1024), ",\n") + "]}"
	for name, text := range map[string]string{
		"inline.toml": "targets = [\n" + numbered(inline, 1024) + "]",
		"tables.toml": numbered("[[targets]]\nname = 't%d'\naddress = "+addresses+"\n", 1024) +
			numbered("[[mounts]]\nsource = 't%d/0'\npath = '/%[1]d'\n", 1024) +
			numbered("[[allow]]\nioc_guid = '%x'\n", 8192),
		"c.json": objects,
		"c.yaml": objects,
	} {
		c, err := loadText(t, name, text)
		check.NoError(t, err)
		check.Equal(t, len(c.Targets), 1024)
	}
}

func TestLimitsSkipStringsAndComments(t *testing.T) {
	noise := strings.Repeat("[{a.", 20) + "=#"
	for _, quoted := range []string{
		`"` + noise + `"`, `"\"` + noise + `\\"`, `'` + noise + `\'`, `""`, `''`,
		`"""` + "\n" + `""` + noise + `\"""` + noise + `""""`, `'''` + "\n''" + noise + `\'''''`,
	} {
		text := "# it's " + noise + "\nvia = " + quoted + " # \"" + noise + "\n"
		_, err := loadText(t, "c.toml", text)
		check.NoError(t, err)

		// What follows the string counts again, even on its line.
		_, err = loadText(t, "c.toml", "a = ["+quoted+", "+strings.Repeat("[", 16))
		check.ErrorHas(t, err, "limit of 16 levels")
	}
	wide := strings.Repeat(" ", 200)
	_, err := loadText(t, "c.yaml", wide+"# a comment\n"+wide+"\r\nvia:"+wide+strings.Repeat("-", 200)+"\n"+wide)
	check.NoError(t, err)
}
