package main

import (
	"fmt"
	"io"
	"time"

	"github.com/srpinit/srpinit/internal/stats"
)

type statsResult struct {
	Time     time.Time       `json:"time"`
	Interval float64         `json:"interval_seconds"`
	Disks    []diskStatsJSON `json:"disks"`
	Failures []failureJSON   `json:"failures"`

	sample stats.Sample
}

type diskStatsJSON struct {
	Target string `json:"target"`
	LUN    uint64 `json:"lun"`
	WWID   string `json:"wwid"`
	Device string `json:"device"`
	figuresJSON
	Paths []pathStatsJSON `json:"paths"`
}

type pathStatsJSON struct {
	Path       string `json:"path"`
	LocalPort  string `json:"local_port"`
	TargetPort string `json:"target_port"`
	Device     string `json:"device"`
	State      string `json:"state"`
	figuresJSON
}

type figuresJSON struct {
	Read       transfersJSON `json:"read"`
	Write      transfersJSON `json:"write"`
	Errors     uint64        `json:"errors"`
	Reconnects uint64        `json:"reconnects"`
}

// transfersJSON has the figures of the interval, and then the totals.
type transfersJSON struct {
	IOPS           float64 `json:"iops"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	Latency        float64 `json:"latency_seconds"`
	Requests       uint64  `json:"requests"`
	Bytes          uint64  `json:"bytes"`
}

func describeSample(s stats.Sample, failures []error) statsResult {
	r := statsResult{
		Time: s.Time, Interval: s.Interval.Seconds(), Disks: []diskStatsJSON{}, Failures: describeFailures(failures),
		sample: s,
	}
	for _, d := range s.Disks {
		disk := diskStatsJSON{
			Target: d.Target, LUN: d.LUN, WWID: d.WWID, Device: d.Device, figuresJSON: describeFigures(s, d.Figures),
			Paths: []pathStatsJSON{},
		}
		for i, p := range d.Paths {
			disk.Paths = append(disk.Paths, pathStatsJSON{
				Path: p.Session, LocalPort: p.LocalPort, TargetPort: p.TargetPort, Device: p.Device, State: p.State,
				figuresJSON: describeFigures(s, d.OnPaths[i]),
			})
		}
		r.Disks = append(r.Disks, disk)
	}
	return r
}

func describeFigures(s stats.Sample, f stats.Figures) figuresJSON {
	change, total := f.Change, f.Total
	return figuresJSON{
		Read: transfersJSON{
			IOPS: s.PerSecond(change.Reads), BytesPerSecond: s.PerSecond(change.ReadBytes),
			Latency: stats.Latency(change.ReadTime, change.Reads).Seconds(), Requests: total.Reads, Bytes: total.ReadBytes,
		},
		Write: transfersJSON{
			IOPS: s.PerSecond(change.Writes), BytesPerSecond: s.PerSecond(change.WriteBytes),
			Latency: stats.Latency(change.WriteTime, change.Writes).Seconds(), Requests: total.Writes, Bytes: total.WriteBytes,
		},
		Errors: total.Errors, Reconnects: total.Reconnects,
	}
}

func (r statsResult) writeText(w io.Writer) {
	if len(r.Disks) > 0 {
		fmt.Fprint(w, r.sample.Table())
	} else if len(r.Failures) == 0 {
		fmt.Fprintln(w, "There is no SRP disk.")
	}
}
