// Package guide runs a page of the manual in the lab's client, and compares the output with what the page shows.
//
// It reads two kinds of code block, and ignores all others:
//
//   - In a console block, "# " starts a command and "> " continues it. The lines below a command are its output.
//   - A block whose first line is a comment such as "# /etc/multipath.conf" is the content of that file.
//
// Every command must succeed, and must print each line that the page shows. The page may leave lines out.
// With -update-guides, a test writes the real output into the page wherever the two differ.
package guide

import (
	"flag"
	"fmt"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
)

var update = flag.Bool("update-guides", false, "write the real output of the guides' commands into their pages")

// environment finds the lab's copy of srpinit, and lets udevadm work in a root that looks like a chroot.
const environment = "export PATH=/tmp:$PATH SYSTEMD_IGNORE_CHROOT=1; set -o pipefail\n"

// Page is a Markdown file with commands to run.
type Page struct {
	t     *testing.T
	name  string
	lines []string
	steps []*step
}

// step is one command, or one file to write.
type step struct {
	section string
	script  string
	// The page shows the output in lines[start:end].
	start, end int
	ran        bool
	// differs says that output lacks a line that the page shows.
	differs bool
	output  []string
}

// Read parses a page. The test fails unless it runs every section that has a command or a file.
func Read(t *testing.T, name string) *Page {
	t.Helper()
	text, err := os.ReadFile(name)
	if err != nil {
		t.Fatal(err)
	}
	p := &Page{t: t, name: name, lines: strings.Split(string(text), "\n")}
	p.parse()
	t.Cleanup(p.finish)
	return p
}

func (p *Page) parse() {
	section := ""
	for i := 0; i < len(p.lines); i++ {
		line := p.lines[i]
		if strings.HasPrefix(line, "#") {
			section = strings.TrimLeft(line, "# ")
		}
		if !strings.HasPrefix(line, "```") {
			continue
		}
		start := i + 1
		length := slices.Index(p.lines[start:], "```")
		if length < 0 {
			p.t.Fatalf("%s:%d: the code block has no end", p.name, start)
		}
		i = start + length
		switch {
		case line == "```console":
			p.parseConsole(section, start, i)
		case strings.HasPrefix(p.lines[start], "# /"):
			file := strings.TrimPrefix(p.lines[start], "# ")
			content := strings.Join(p.lines[start:i], "\n")
			script := fmt.Sprintf("mkdir -p %s && cat >%s <<'END'\n%s\nEND", path.Dir(file), file, content)
			p.steps = append(p.steps, &step{section: section, script: script, start: i, end: i})
		}
	}
}

func (p *Page) parseConsole(section string, start, end int) {
	var current *step
	for i := start; i < end; i++ {
		line := p.lines[i]
		switch {
		case strings.HasPrefix(line, "# "):
			current = &step{section: section, script: line[2:], start: i + 1}
			p.steps = append(p.steps, current)
		case current == nil:
			p.t.Fatalf("%s:%d: the console block does not start with a command", p.name, i+1)
		case strings.HasPrefix(line, "> ") && current.start == i:
			current.script += "\n" + line[2:]
			current.start++
		}
		current.end = i + 1
	}
}

// Run runs the commands under these headings, and writes their files.
func (p *Page) Run(sections ...string) {
	p.t.Helper()
	for _, section := range sections {
		found := false
		for _, s := range p.steps {
			if s.section == section {
				found = true
				p.run(s)
			}
		}
		if !found {
			p.t.Fatalf("%s has nothing to run under %q", p.name, section)
		}
	}
}

func (p *Page) run(s *step) {
	p.t.Helper()
	out, code := labtest.Try(p.t, "srplab", "on", "client", environment+s.script)
	p.t.Logf("# %s\n%s", s.script, out)
	s.ran = true
	if code != 0 {
		p.t.Errorf("%s:%d: the command exits with %d", p.name, s.start, code)
		return
	}
	for line := range strings.Lines(strings.TrimRight(out, "\n")) {
		if !progress.MatchString(line) {
			s.output = append(s.output, strings.TrimRight(line, " \n"))
		}
	}
	printed := make(map[string]bool)
	for _, line := range s.output {
		printed[normalize(line)] = true
	}
	// A command that the page shows without output must print none.
	if s.start == s.end && len(s.output) > 0 {
		p.mismatch(s, "the page shows no output")
	}
	for _, line := range p.lines[s.start:s.end] {
		if line != "..." && !printed[normalize(line)] {
			p.mismatch(s, fmt.Sprintf("the command does not print %q", line))
		}
	}
}

func (p *Page) mismatch(s *step, problem string) {
	p.t.Helper()
	s.differs = true
	if !*update {
		p.t.Errorf("%s:%d: %s; -update-guides corrects the page", p.name, s.start, problem)
	}
}

// progress matches the log lines that a command prints only if the lab is slow.
var progress = regexp.MustCompile(`^[\d:]+ INF `)

// varying matches what differs between two runs: the names that the kernel picks, SCSI addresses, the time of a log
// line, the branches of multipath's tree, whose order follows from the names, and the LIDs that OpenSM picks.
var varying = regexp.MustCompile(`\bsd[a-z]+\b|\b(host|srp|ublkb|nbd|dm-)\d+\b|\b\d+(:\d+)+\b|^[ |` + "`" + `+-]+` +
	`|status=(active|enabled)|\bLID \d+|:1 +\d+ `)

func normalize(line string) string {
	return strings.Join(strings.Fields(varying.ReplaceAllString(line, "_ ")), " ")
}

func (p *Page) finish() {
	lines := slices.Clone(p.lines)
	for _, s := range slices.Backward(p.steps) {
		if !s.ran && !p.t.Failed() {
			p.t.Errorf("%s: the test does not run the section %q", p.name, s.section)
		}
		if s.differs {
			lines = slices.Replace(lines, s.start, s.end, s.output...)
		}
	}
	if !*update {
		return
	}
	if err := os.WriteFile(p.name, []byte(strings.Join(lines, "\n")), 0o644); err != nil {
		p.t.Error(err)
	}
}
