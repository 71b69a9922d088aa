//go:build manual

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/cpuguy83/go-md2man/v2/md2man"
	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
)

func init() {
	addManual = func(root *cobra.Command) {
		root.AddCommand(&cobra.Command{
			Use: "manual CONFIGURATION.md DIR", Short: "Write the man pages to DIR/man5 and DIR/man8", Hidden: true,
			Args:             cobra.ExactArgs(2),
			PersistentPreRun: func(*cobra.Command, []string) {}, // the builder's configuration has no part in it
			RunE:             func(_ *cobra.Command, args []string) error { return writeManual(root, args[0], args[1]) },
		})
	}
}

// writeManual dates the pages by SOURCE_DATE_EPOCH, if that is set.
func writeManual(root *cobra.Command, reference, dir string) error {
	markdown, err := os.ReadFile(reference)
	if err != nil {
		return err
	}
	for _, section := range []string{"man5", "man8"} {
		if err := os.MkdirAll(filepath.Join(dir, section), 0o755); err != nil {
			return err
		}
	}
	root.DisableAutoGenTag = true
	root.Long += "\n\nThe configuration file and the tunables are in **srpinit.yaml(5)**, " +
		"and the full manual is in /usr/share/doc/srpinit."
	header := doc.GenManHeader{Section: "8", Source: "srpinit " + version(), Manual: "System Administration"}
	if err := doc.GenManTree(root, &header, filepath.Join(dir, "man8")); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "man5", "srpinit.yaml.5"),
		md2man.Render(configurationPage(string(markdown), header.Source)), 0o644)
}

var (
	markdownLink  = regexp.MustCompile(`\[([^]]+)\]\([^)]+\)`)
	markdownTable = regexp.MustCompile(`(?m)(^\|.*\n){3,}`)
)

func configurationPage(markdown, source string) []byte {
	_, body, _ := strings.Cut(markdown, "\n")
	body = markdownTable.ReplaceAllStringFunc(markdownLink.ReplaceAllString(body, "$1"), definitions)
	return fmt.Appendf(nil, `%% "SRPINIT.YAML" "5" "" %q "File Formats"
# NAME
srpinit.yaml - the configuration file and tunables of srpinit

# SYNOPSIS
/etc/srpinit/config.yaml

# DESCRIPTION
%s
# SEE ALSO
**srpinit(8)**
`, source, body)
}

// definitions turns a table, which is too wide for a terminal, into a list. The last column is each item's text.
func definitions(table string) string {
	cells := func(row string) []string { return strings.Split(strings.Trim(row, "| "), " | ") }
	rows := strings.Split(strings.TrimSpace(table), "\n")
	heads := cells(rows[0])
	var list strings.Builder
	for _, row := range rows[2:] {
		c := cells(row)
		fmt.Fprintf(&list, "%s\n: %s", c[0], c[len(c)-1])
		for i := 1; i < min(len(c), len(heads))-1; i++ {
			fmt.Fprintf(&list, ". %s: %s", heads[i], c[i])
		}
		list.WriteString(".\n\n")
	}
	return list.String()
}
