package main

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/term"

	"github.com/srpinit/srpinit/internal/support/textwrap"
	"github.com/srpinit/srpinit/internal/wire"
)

// screen lays text out for a terminal, or for a file.
type screen struct {
	width  int
	colour bool
}

func screenOf(w io.Writer) screen {
	f, isFile := w.(*os.File)
	terminal := isFile && term.IsTerminal(int(f.Fd()))
	return screen{width: textwrap.Width(w), colour: terminal && wantsColour()}
}

// wantsColour follows the conventions of NO_COLOR and CLICOLOR.
func wantsColour() bool {
	forced := cmp.Or(os.Getenv("CLICOLOR_FORCE"), "0") != "0"
	return os.Getenv("NO_COLOR") == "" && (os.Getenv("CLICOLOR") != "0" || forced) && os.Getenv("TERM") != "dumb"
}

// cell is text that stays on one line. Its zero style is plain.
type cell struct {
	text  string
	style style
	// width, if it is more than the text's, is that of its column.
	width int
}

// cellGap is the blanks between two cells.
const cellGap = 2

// style is the parameters of ECMA-48's SELECT GRAPHIC RENDITION.
type style string

// The styles. They use the terminal's own palette, which suits its background.
const (
	styleName     style = "1"    // bold
	styleHeading  style = "2"    // faint
	styleOK       style = "32"   // green
	styleDegraded style = "33"   // yellow
	styleFailed   style = "31;1" // red and bold
)

func (c cell) length() int { return utf8.RuneCountInString(wire.Printable(c.text)) }

// paint returns a cell's text, safe to print, and in its style if s has colour.
func (s screen) paint(c cell) string {
	if !s.colour || c.style == "" {
		return wire.Printable(c.text)
	}
	return "\x1b[" + string(c.style) + "m" + wire.Printable(c.text) + "\x1b[0m"
}

// row writes cells with two blanks between them, and leaves out those without text or width.
// What does not fit goes on in a line that is indented further. No cell is cut, even if it is wider than the screen.
func (s screen) row(w io.Writer, indent int, cells ...cell) {
	const hanging = 4
	var line strings.Builder
	at, end := indent, 0 // where the next cell starts, and where the line's text ends
	for _, c := range cells {
		width := max(c.width, c.length())
		if width == 0 {
			continue
		}
		if at+width > s.width {
			if end > 0 {
				fmt.Fprintln(w, line.String())
			}
			line.Reset()
			at, end = max(0, min(indent+hanging, s.width-width)), 0
		}
		if c.text != "" {
			line.WriteString(strings.Repeat(" ", at-end) + s.paint(c))
			end = at + c.length()
		}
		at += width + cellGap
	}
	if end > 0 {
		fmt.Fprintln(w, line.String())
	}
}

// sentence writes a label and a text, which wraps beneath its own start.
func (s screen) sentence(w io.Writer, label cell, text string) {
	prefix := fmt.Sprintf("%-*s", label.width, label.text)
	filled := textwrap.Fill(prefix, wire.Line(text), s.width)
	if label.text != "" {
		filled = strings.Replace(filled, label.text, s.paint(label), 1)
	}
	fmt.Fprint(w, filled)
}
