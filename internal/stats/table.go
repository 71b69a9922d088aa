package stats

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/wire"
)

// The table has a name, and then eight cells with a blank before each. An adapter's port and a GID fit the name.
const (
	lineWidth = 100
	cellWidth = 6
	nameWidth = lineWidth - 8*(1+cellWidth)
	// rateCells is how many of the cells are for the interval.
	rateCells = 6
)

type row struct{ name, cells string }

// Table returns a line for each disk, and beneath it one for each of its paths. None is over 100 columns.
func (s Sample) Table() string {
	rows := []row{{"DISK AND PATHS", cells("R/S", "W/S", "RMIB/S", "WMIB/S", "R-MS", "W-MS", "ERRORS", "RECONN")}}
	for _, d := range s.Disks {
		rows = append(rows, row{diskName(d.Disk), s.rates(d.Change) + totals(d.Total)})
		for i, p := range d.Paths {
			rates := s.rates(d.OnPaths[i].Change)
			if !p.Works && d.OnPaths[i].Change.Reads+d.OnPaths[i].Change.Writes == 0 {
				rates = fmt.Sprintf(" %*.[1]*s", rateCells*(1+cellWidth)-1, wire.Printable(p.State))
			}
			name := "  " + cmp.Or(p.LocalPort, "-") + " " + cmp.Or(p.TargetPort, "-")
			rows = append(rows, row{wire.Printable(name), rates + totals(d.OnPaths[i].Total)})
		}
	}
	var width int
	for _, r := range rows {
		width = max(width, min(utf8.RuneCountInString(r.name), nameWidth))
	}
	var table strings.Builder
	for _, r := range rows {
		if utf8.RuneCountInString(r.name) > width { // as df does, so that the name can still be copied
			for part := range slices.Chunk([]rune(r.name), lineWidth) {
				fmt.Fprintln(&table, string(part))
			}
			r.name = ""
		}
		fmt.Fprintf(&table, "%-*s%s\n", width, r.name, r.cells)
	}
	return table.String()
}

func diskName(d health.Disk) string {
	name := fmt.Sprintf("%s/%d", d.Target, d.LUN)
	switch {
	case !strings.HasPrefix(d.Device, "/"): // an export's URI is too long to repeat
	case len(name+" "+d.Device) <= nameWidth:
		name += " " + d.Device
	default:
		name += " " + filepath.Base(d.Device)
	}
	return wire.Printable(name)
}

func (s Sample) rates(c Counts) string {
	const mebibyte = 1 << 20
	return cells(number(s.PerSecond(c.Reads), 0), number(s.PerSecond(c.Writes), 0),
		number(s.PerSecond(c.ReadBytes)/mebibyte, 1), number(s.PerSecond(c.WriteBytes)/mebibyte, 1),
		milliseconds(c.ReadTime, c.Reads), milliseconds(c.WriteTime, c.Writes))
}

func totals(c Counts) string {
	return cells(number(float64(c.Errors), 0), number(float64(c.Reconnects), 0))
}

func cells(texts ...string) string {
	var line strings.Builder
	for _, text := range texts {
		fmt.Fprintf(&line, " %*s", cellWidth, text)
	}
	return line.String()
}

func milliseconds(sum time.Duration, requests uint64) string {
	if requests == 0 {
		return "-"
	}
	return number(Latency(sum, requests).Seconds()*1000, 3)
}

// number prints n with as many of the decimals as fit a cell. If the whole part does not fit, it uses a prefix.
func number(n float64, decimals int) string {
	for _, prefix := range []string{"", "k", "M", "G", "T", "P", "E"} {
		for kept := decimals; kept >= 0; kept-- {
			text := strconv.FormatFloat(n, 'f', kept, 64) + prefix
			if len(text) <= cellWidth {
				return text
			}
		}
		n, decimals = n/1000, 0
	}
	return "inf"
}
