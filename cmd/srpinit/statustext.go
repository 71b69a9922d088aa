package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/support/bytesize"
)

const noSession = "There is no SRP session."

var levelStyles = map[string]style{
	health.OK.String(): styleOK, health.Degraded.String(): styleDegraded, health.Failed.String(): styleFailed,
}

func levelCell(level string) cell { return cell{text: level, style: levelStyles[level]} }

// statusBlock is a disk, or those paths of a target that lead to no disk.
type statusBlock struct {
	title, details []cell
	paths          []pathHealthJSON
}

func (r statusResult) writeText(w io.Writer) {
	blocks := r.Health.blocks()
	shared := newPathTable(blocks...)
	for _, b := range blocks {
		table := shared
		if table.width() > r.screen.width { // one disk's long names need not wrap another's rows
			table = newPathTable(b)
		}
		r.screen.row(w, 0, b.title...)
		r.screen.row(w, cellGap, b.details...)
		table.write(w, r.screen, b.paths)
		fmt.Fprintln(w)
	}
	notes := r.notes(blocks)
	for _, note := range notes {
		r.screen.sentence(w, cell{}, note)
	}
	if len(notes) > 0 && len(blocks) > 0 {
		fmt.Fprintln(w)
	}
	r.Health.write(w, r.screen)
}

// blocks returns each target's disks, and then its other paths.
func (h healthJSON) blocks() (blocks []statusBlock) {
	type ends struct{ session, local, target string }
	shown := make(map[ends]bool)
	for _, d := range h.Disks {
		for _, p := range d.Paths {
			shown[ends{p.Session, p.LocalPort, p.TargetPort}] = true
		}
	}
	for _, t := range h.Targets {
		for _, d := range h.Disks {
			if d.Target == t.Name {
				blocks = append(blocks, d.block())
			}
		}
		rest := slices.DeleteFunc(slices.Clone(t.Paths), func(p pathHealthJSON) bool {
			return shown[ends{p.Session, p.LocalPort, p.TargetPort}]
		})
		if len(rest) > 0 || len(t.Paths) == 0 {
			blocks = append(blocks, t.block(rest))
		}
	}
	return blocks
}

func (d diskHealthJSON) block() statusBlock {
	b := statusBlock{paths: d.Paths, details: []cell{{text: cmp.Or(d.WWID, "no WWID")}, {text: d.Device}}}
	b.title = []cell{
		{text: d.Target, style: styleName}, {text: fmt.Sprint("LUN ", d.LUN)}, {text: bytesize.Format(d.Size)},
	}
	if d.ReadOnly {
		b.title = append(b.title, cell{text: "read-only"})
	}
	b.title = append(b.title, d.count(), levelCell(d.Level))
	if d.unjoined() {
		b.details = append(b.details, cell{text: "(no multipath map)"})
	}
	for _, mount := range d.Mounts {
		b.details = append(b.details, cell{text: "on " + mount})
	}
	return b
}

// unjoined reports whether the disk's device is only one of several paths.
func (d diskHealthJSON) unjoined() bool {
	return slices.ContainsFunc(d.Paths, func(p pathHealthJSON) bool { return p.Device == d.Device }) &&
		slices.ContainsFunc(d.Paths, func(p pathHealthJSON) bool { return p.Device != d.Device && p.Device != "" })
}

func (t targetHealthJSON) block(paths []pathHealthJSON) statusBlock {
	what := "not attached"
	if slices.ContainsFunc(t.Paths, func(p pathHealthJSON) bool { return p.Session != "" }) {
		what = "no disk"
	}
	title := []cell{{text: t.Name, style: styleName}, {text: what}, t.count(), levelCell(t.Level)}
	return statusBlock{title: title, paths: paths}
}

func (p pathsJSON) count() cell {
	switch p.Wanted {
	case 0:
		return cell{}
	case 1:
		return cell{text: fmt.Sprintf("%d of 1 path", p.Running)}
	}
	return cell{text: fmt.Sprintf("%d of %d paths", p.Running, p.Wanted)}
}

// pathTable has the widths of the columns. One that no path fills has none.
type pathTable []int

var pathHeadings = []string{"PATH", "DEV", "LOCAL", "TARGET", "STATE", "ALUA", "TIMERS"}

func (p pathHealthJSON) cells() []cell {
	state := cell{text: p.State, style: styleFailed}
	switch {
	case p.State == backend.Drained:
		state.style = styleDegraded
	case p.Works:
		state.style = styleOK
	}
	var timers []string
	for _, t := range p.Timers {
		if t.Seconds < 0 {
			timers = append(timers, "off")
		} else {
			timers = append(timers, strconv.FormatFloat(t.Seconds, 'f', -1, 64))
		}
	}
	return []cell{
		{text: p.Session},
		{text: strings.TrimPrefix(p.Device, "/dev/")},
		{text: p.LocalPort},
		{text: p.TargetPort},
		state,
		{text: string(p.ALUA)},
		{text: strings.Join(timers, "/")},
	}
}

func newPathTable(blocks ...statusBlock) pathTable {
	widths := make(pathTable, len(pathHeadings))
	for _, b := range blocks {
		for _, p := range b.paths {
			for i, c := range p.cells() {
				if c.text != "" {
					widths[i] = max(widths[i], c.length(), len(pathHeadings[i]))
				}
			}
		}
	}
	return widths
}

// width returns that of a row, with its indent.
func (t pathTable) width() (total int) {
	for _, width := range t {
		if width > 0 {
			total += cellGap + width
		}
	}
	return total
}

func (t pathTable) write(w io.Writer, s screen, paths []pathHealthJSON) {
	if len(paths) == 0 {
		return
	}
	var headings []cell
	for _, text := range pathHeadings {
		headings = append(headings, cell{text: text, style: styleHeading})
	}
	t.writeRow(w, s, headings)
	for _, p := range paths {
		t.writeRow(w, s, p.cells())
	}
}

func (t pathTable) writeRow(w io.Writer, s screen, cells []cell) {
	var row []cell
	for i, c := range cells {
		if t[i] > 0 {
			row = append(row, cell{text: cmp.Or(c.text, "-"), style: c.style, width: t[i]})
		}
	}
	s.row(w, cellGap, row...)
}

// notes returns the sentences between the disks and the verdict.
func (r statusResult) notes(blocks []statusBlock) (notes []string) {
	unreadable := slices.ContainsFunc(r.Health.Findings, func(f healthFindingJSON) bool {
		return f.Cause == health.CauseUnreadable
	})
	if len(r.Sessions) == 0 && !unreadable && len(r.whats) == 0 {
		notes = append(notes, noSession)
	}
	notes = append(notes, timerLegends(blocks)...)
	var foreign []string
	for _, s := range r.Sessions {
		for _, address := range s.Awaited {
			if slices.ContainsFunc(r.Health.Drains, func(d drainHealthJSON) bool { return d.Port == address }) {
				continue
			}
			notes = append(notes, fmt.Sprintf("%s has not answered since the login of %s. It becomes a path if it has "+
				"the same disks.", address, s.Path))
		}
		if slices.Contains(r.whats, s.Path) {
			notes = append(notes, s.summary()...)
		} else if !s.Ours {
			foreign = append(foreign, s.Path)
		}
	}
	if len(foreign) > 0 {
		notes = append(notes, "Sessions made by another program: "+strings.Join(foreign, ", ")+".")
	}
	for _, drain := range r.Health.Drains {
		notes = append(notes, fmt.Sprintf("%s is drained, until `srpinit login %[1]s`.", drain.Port))
	}
	return notes
}

// timerLegends names the timers of each kind of session.
func timerLegends(blocks []statusBlock) (legends []string) {
	for _, b := range blocks {
		for _, p := range b.paths {
			var names []string
			for _, t := range p.Timers {
				names = append(names, t.Name)
			}
			kind := strings.TrimRight(p.Session, "0123456789")
			legend := fmt.Sprintf("Timers of %sN, in seconds: %s.", kind, strings.Join(names, "/"))
			if len(names) > 0 && !slices.Contains(legends, legend) {
				legends = append(legends, legend)
			}
		}
	}
	return legends
}

// write prints the verdict and its findings. A next step follows the last of a run of findings that share it.
func (v verdictJSON) write(w io.Writer, s screen) {
	const labelWidth = len("  degraded  ")
	fmt.Fprintln(w, "Health:", s.paint(levelCell(v.Level)))
	for i, f := range v.Findings {
		about := string(f.Cause)
		if !f.Since.IsZero() {
			about += fmt.Sprint(", for ", max(0, time.Since(f.Since).Round(time.Second)))
		}
		label := cell{text: "  " + f.Level, style: levelStyles[f.Level], width: labelWidth}
		s.sentence(w, label, fmt.Sprintf("%s [%s]", f.Text, about))
		if f.Next != "" && (i+1 == len(v.Findings) || v.Findings[i+1].Next != f.Next) {
			s.sentence(w, cell{width: labelWidth}, f.Next)
		}
	}
}
