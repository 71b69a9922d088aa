package stats

import (
	"maps"
	"time"

	"github.com/srpinit/srpinit/internal/health"
)

// Figures is the activity of a disk or a path.
type Figures struct {
	// Change is what happened in the interval of the sample.
	Change, Total Counts
}

// Disk is a disk of a sample. Its figures are the sums over its paths, including those that have gone.
type Disk struct {
	health.Disk
	Figures
	// OnPaths has the figures of each of Paths.
	OnPaths []Figures
}

// Sample is the activity between two reports. Its disks and paths are those of the second, in its order.
type Sample struct {
	Time     time.Time
	Interval time.Duration
	Disks    []Disk
}

// Meter compares each report with those before it. Its zero value is ready.
type Meter struct {
	at    time.Time
	disks map[DiskKey]*diskMeter
}

type diskMeter struct {
	seen  time.Time
	total Counts
	paths map[PathKey]*pathMeter
}

type pathMeter struct {
	Tally
	// read is when its counters were last known.
	read time.Time
}

// keepTime is our choice: how long a meter keeps the totals of a disk that has gone.
const keepTime = time.Hour

// Sample takes the disks of a report that was made at now. The first sample has only totals.
func (m *Meter) Sample(disks []health.Disk, now time.Time) Sample {
	sample := Sample{Time: now}
	if m.disks == nil {
		m.disks = make(map[DiskKey]*diskMeter)
	} else {
		sample.Interval = now.Sub(m.at)
	}
	for i, key := range DiskKeys(disks) {
		if m.disks[key] == nil {
			m.disks[key] = &diskMeter{paths: make(map[PathKey]*pathMeter)}
		}
		sample.Disks = append(sample.Disks, m.disks[key].sample(disks[i], m.at, now))
	}
	maps.DeleteFunc(m.disks, func(_ DiskKey, d *diskMeter) bool { return now.Sub(d.seen) > keepTime })
	m.at = now
	return sample
}

func (m *diskMeter) sample(d health.Disk, before, now time.Time) Disk {
	m.seen = now
	disk := Disk{Disk: d}
	for i, key := range PathKeys(d.Paths) {
		if m.paths[key] == nil {
			m.paths[key] = new(pathMeter)
		}
		path := m.paths[key]
		change := path.Add(d.Paths[i])
		m.total = m.total.Plus(change)
		if before.IsZero() || !path.read.Equal(before) { // it may have taken far longer than the interval
			change = Counts{}
		}
		if hasReading(d.Paths[i]) {
			path.read = now
		}
		disk.Change = disk.Change.Plus(change)
		disk.OnPaths = append(disk.OnPaths, Figures{Change: change, Total: path.Total})
	}
	disk.Total = m.total
	return disk
}

// PerSecond returns the rate of a count of the sample's interval.
func (s Sample) PerSecond(count uint64) float64 {
	if s.Interval <= 0 {
		return 0
	}
	return float64(count) / s.Interval.Seconds()
}

// Latency returns the mean time of some requests, and zero if there was none.
func Latency(sum time.Duration, requests uint64) time.Duration {
	if requests == 0 {
		return 0
	}
	return sum / time.Duration(requests)
}
