// Package textwrap breaks messages into lines that fit a terminal.
package textwrap

import (
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// Our choices: the widest line, and the narrowest for which wrapping still helps.
const (
	MaxWidth = 100
	minWidth = 40
)

// Width returns the columns of w if that is a terminal narrower than [MaxWidth], and otherwise MaxWidth.
func Width(w io.Writer) int {
	f, isFile := w.(*os.File)
	if !isFile {
		return MaxWidth
	}
	size, err := unix.IoctlGetWinsize(int(f.Fd()), unix.TIOCGWINSZ)
	if err != nil || size.Col == 0 { // a serial console has no size
		return MaxWidth
	}
	return min(max(int(size.Col), minWidth), MaxWidth)
}

// word is what must stay on one line: a flag with its value, or a run without blanks, except those in backquotes.
var word = lazyregexp.New(`--[a-z-]+ (?:\S+=|[A-Z]{3})\S*|(?:` + "`[^`]*`" + `|\S)+`)

// Fill returns prefix and text as lines of at most width columns, each with its line end.
// The later lines are indented as far as the prefix reaches.
//
// It breaks no word, and no command in backquotes. One that is too long for the indent starts further left.
// One that is longer than width has a line to itself.
func Fill(prefix, text string, width int) string {
	indent := utf8.RuneCountInString(prefix)
	var lines strings.Builder
	line, gap := prefix, ""
	for _, w := range word.FindAllString(text, -1) {
		length := utf8.RuneCountInString(w)
		if utf8.RuneCountInString(line+gap)+length > width {
			lines.WriteString(finish(line))
			line = strings.Repeat(" ", max(0, min(indent, width-length)))
			gap = ""
		}
		line += gap + w
		gap = " "
	}
	lines.WriteString(finish(line))
	return lines.String()
}

// finish ends a line, and drops one that is blank.
func finish(line string) string {
	line = strings.TrimRight(line, " ")
	if line == "" {
		return ""
	}
	return line + "\n"
}
