package multipath

import (
	"context"
	"fmt"
	"math"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// Forever is the QueueTime of a map that never gives up.
const Forever time.Duration = math.MaxInt64

var pollingInterval = lazyregexp.New(`(?m)^\s*polling_interval\s+"?(\d{1,6})`)

// QueueTime returns how long a map holds I/O back once it has no path. While it has none, that is the time left.
func (d Daemon) QueueTime(ctx context.Context, m Map) (time.Duration, error) {
	rows, err := d.table(ctx, "maps", "%d", "%Q|%f")
	if err != nil {
		return 0, err
	}
	row, known := rows[filepath.Base(m.Path)]
	if !known {
		return 0, fmt.Errorf("multipathd does not watch %s", m.Path)
	}
	queueing, features, _ := strings.Cut(row, "|")
	number, unit, _ := strings.Cut(queueing, " ")
	n, _ := strconv.ParseInt(number, 10, 32) // it is a number if it has a unit
	switch {
	case unit == "sec":
		return time.Duration(n) * time.Second, nil
	case unit == "chk":
		interval, err := d.pollingInterval(ctx)
		return time.Duration(min(n*interval, math.MaxInt32)) * time.Second, err
	case queueing == "on", queueing == "-" && strings.Contains(features, "queue_if_no_path"):
		return Forever, nil
	}
	return 0, nil
}

// pollingInterval is the unit of no_path_retry, in seconds.
func (d Daemon) pollingInterval(ctx context.Context) (int64, error) {
	settings, err := d.ask(ctx, "show config local")
	if err != nil {
		return 0, err
	}
	m := pollingInterval.FindStringSubmatch(settings)
	if m == nil {
		return 0, fmt.Errorf("multipathd does not show its polling_interval")
	}
	return strconv.ParseInt(m[1], 10, 64)
}
