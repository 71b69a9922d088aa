//go:build !nometrics

package metrics

import (
	"slices"
	"strconv"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
)

// The labels of the first release. Their path is a session's name, which a new login changes.
var (
	ofSession     = []string{"path", "frontend", "ioc_guid", "id_ext"}
	ofSessionDisk = []string{"path", "lun", "wwid", "device"}
)

// The series of the first release.
var (
	configOK = gauge("config_ok", "Whether the config file was good when it was last read.", lowest)
	readable = gauge("sessions_readable", "Whether all sessions could be read.", lowest)
	targetUp = gauge("target_up", "Whether a target of the config file has a path that carries I/O.", lowest, ofTarget)
	mountUp  = gauge("mount_up", "Whether a mount of the config file is mounted, and works.", lowest, ofMount)

	sessionUp         = gauge("session_up", "Whether the session carries I/O.", lowest, ofSession)
	sessionDepth      = gauge("session_queue_depth", "The granted depth.", lowest, ofSession)
	sessionRetries    = gauge("session_retries", "Retries, as status counts them.", sum, ofSession)
	sessionReconnects = counter("session_reconnects_total", "Logins after a lost path.", ofSession)

	diskUp   = gauge("disk_up", "Whether the disk can do I/O.", lowest, ofSessionDisk)
	diskSize = gauge("disk_size_bytes", "The size of the disk.", lowest, ofSessionDisk)
	mads     = counter("mads_total", "Management datagrams of a local port.", []string{"port", "event"})
)

func (s samples) addSessions(state State) {
	s.flag(readable, state.Readable)
	ports := make(map[string]bool)
	for _, a := range state.Sessions {
		labels := []string{a.Name, string(a.Frontend), a.IOCGUID.String(), a.IDExt.String()}
		s.flag(sessionUp, carries(a), labels...)
		s.add(sessionDepth, float64(a.QueueDepth), labels...)
		s.add(sessionReconnects, float64(a.Reconnects), labels...)
		s.add(sessionRetries, float64(a.Retries), labels...)
		for _, d := range a.Disks {
			labels := []string{a.Name, strconv.FormatUint(d.Number, 10), d.WWID, d.Device}
			s.flag(diskUp, carries(a) && d.Problem == "", labels...)
			s.add(diskSize, float64(d.Size), labels...)
		}
		if c := a.Counters; c != nil && !ports[a.Port] {
			ports[a.Port] = true
			s.add(mads, float64(c.Sent), a.Port, "sent")
			s.add(mads, float64(c.Retried), a.Port, "retried")
			s.add(mads, float64(c.TimedOut), a.Port, "timed_out")
			s.add(mads, float64(c.Dropped), a.Port, "dropped")
			s.add(mads, float64(c.Queued), a.Port, "queued")
		}
	}
}

func carries(a backend.Attachment) bool { return a.State == backend.Running && a.Trouble == "" }

func (s samples) addSteps(state State) {
	s.flag(configOK, state.ConfigOK)
	working := make(map[string]bool)
	for _, a := range state.Sessions {
		working[a.Key()] = carries(a)
	}
	for _, step := range state.Steps {
		if step.IsMount {
			dead := slices.ContainsFunc(state.Report.Findings, func(f health.Finding) bool {
				return f.Mount == step.Name && (f.Cause == health.CauseMountDead || f.Cause == health.CauseNotMounted)
			})
			s.flag(mountUp, step.IsUp() && !dead, step.Name)
			continue
		}
		works := slices.ContainsFunc(step.Sessions, func(a backend.Attachment) bool { return working[a.Key()] })
		s.flag(targetUp, works, step.Name)
	}
}
