package main

import (
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
)

// verdictJSON is the outcome of a diagnosis.
type verdictJSON struct {
	Level    string              `json:"level"`
	Findings []healthFindingJSON `json:"findings"`
}

// healthJSON is a whole diagnosis.
type healthJSON struct {
	verdictJSON
	Targets []targetHealthJSON `json:"targets"`
	Disks   []diskHealthJSON   `json:"disks"`
	Mounts  []mountHealthJSON  `json:"mounts"`
	Drains  []drainHealthJSON  `json:"drains"`
}

type healthFindingJSON struct {
	Level      string       `json:"level"`
	Cause      health.Cause `json:"cause"`
	Target     string       `json:"target,omitempty"`
	Disk       string       `json:"disk,omitempty"`
	Mount      string       `json:"mount,omitempty"`
	LocalPort  string       `json:"local_port,omitempty"`
	TargetPort string       `json:"target_port,omitempty"`
	Since      time.Time    `json:"since,omitzero"`
	Text       string       `json:"text"`
	Next       string       `json:"next,omitempty"`
}

// pathsJSON is what a target and a disk have in common.
type pathsJSON struct {
	Level   string           `json:"level"`
	Wanted  int              `json:"wanted_paths"`
	Running int              `json:"running_paths"`
	Paths   []pathHealthJSON `json:"paths"`
}

type targetHealthJSON struct {
	Name       string `json:"name"`
	Configured bool   `json:"configured"`
	pathsJSON
}

type diskHealthJSON struct {
	Target   string   `json:"target"`
	LUN      uint64   `json:"lun"`
	WWID     string   `json:"wwid"`
	Size     int64    `json:"size"`
	Device   string   `json:"device"`
	ReadOnly bool     `json:"read_only"`
	Mounts   []string `json:"mounts"`
	pathsJSON
}

type pathHealthJSON struct {
	Session    string         `json:"session,omitempty"`
	Device     string         `json:"device,omitempty"`
	LocalPort  string         `json:"local_port"`
	TargetPort string         `json:"target_port"`
	State      string         `json:"state"`
	Reason     string         `json:"reason,omitempty"`
	Works      bool           `json:"works"`
	ALUA       backend.Access `json:"alua,omitempty"`
	DownSince  time.Time      `json:"down_since,omitzero"`
	Reconnects uint64         `json:"reconnects"`
	Timers     []timerJSON    `json:"timers,omitempty"`
	Foreign    bool           `json:"foreign,omitempty"`
}

type timerJSON struct {
	Name string `json:"name"`
	// Seconds is -1 for a timer that is off.
	Seconds float64 `json:"seconds"`
}

type mountHealthJSON struct {
	Path  string `json:"path"`
	Level string `json:"level"`
}

type drainHealthJSON struct {
	Port  string    `json:"port"`
	Since time.Time `json:"since,omitzero"`
}

func describeVerdict(r health.Report) verdictJSON {
	v := verdictJSON{Level: r.Level.String(), Findings: []healthFindingJSON{}}
	for _, f := range r.Findings {
		v.Findings = append(v.Findings, healthFindingJSON{
			Level: f.Level.String(), Cause: f.Cause, Target: f.Target, Disk: f.Disk, Mount: f.Mount,
			LocalPort: f.LocalPort, TargetPort: f.TargetPort, Since: f.Since, Text: f.Text, Next: f.Next,
		})
	}
	return v
}

func describeHealth(r health.Report) healthJSON {
	h := healthJSON{
		verdictJSON: describeVerdict(r),
		Targets:     []targetHealthJSON{}, Disks: []diskHealthJSON{},
		Mounts: []mountHealthJSON{}, Drains: []drainHealthJSON{},
	}
	for _, t := range r.Targets {
		h.Targets = append(h.Targets, targetHealthJSON{
			Name: t.Name, Configured: t.Configured,
			pathsJSON: pathsJSON{t.Level.String(), t.Wanted, t.Running, describePathHealth(t.Paths)},
		})
	}
	for _, d := range r.Disks {
		h.Disks = append(h.Disks, diskHealthJSON{
			Target: d.Target, LUN: d.LUN, WWID: d.WWID, Size: d.Size, Device: d.Device, ReadOnly: d.ReadOnly,
			Mounts:    append([]string{}, d.Mounts...),
			pathsJSON: pathsJSON{d.Level.String(), d.Wanted, d.Running, describePathHealth(d.Paths)},
		})
	}
	for _, m := range r.Mounts {
		h.Mounts = append(h.Mounts, mountHealthJSON{Path: m.Path, Level: m.Level.String()})
	}
	for _, drain := range r.Drains {
		h.Drains = append(h.Drains, drainHealthJSON{Port: drain.Port, Since: drain.Since})
	}
	return h
}

func describePathHealth(paths []health.Path) []pathHealthJSON {
	described := []pathHealthJSON{}
	for _, p := range paths {
		path := pathHealthJSON{
			Session: p.Session, Device: p.Device, LocalPort: p.LocalPort, TargetPort: p.TargetPort,
			State: p.State, Reason: p.Reason, Works: p.Works, ALUA: p.Access, DownSince: p.DownSince,
			Reconnects: p.Reconnects, Foreign: p.Foreign,
		}
		for _, t := range p.Timers {
			timer := timerJSON{Name: t.Name, Seconds: t.Length.Seconds()}
			if t.Length < 0 {
				timer.Seconds = -1
			}
			path.Timers = append(path.Timers, timer)
		}
		described = append(described, path)
	}
	return described
}
