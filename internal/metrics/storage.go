//go:build !nometrics

package metrics

import (
	"runtime"
	"slices"
	"strconv"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
)

// These labels stay the same after a new login.
var (
	ofTarget = []string{"target"}
	ofMount  = []string{"mount"}
	ofDisk   = []string{"target", "lun", "wwid"}
	ofPorts  = []string{"local_port", "target_port"}
	// ofDirection is read or write.
	ofDirection = []string{"direction"}
)

const levels = ": 0 ok, 1 degraded, 2 failed."

var (
	buildInfo = gauge("build_info", "The version of srpinit. Always 1.", highest, []string{"version", "goversion"})

	hostHealth   = gauge("health", "The health of all the host's SRP storage"+levels, highest)
	targetHealth = gauge("target_health", "The health of a target"+levels, highest, ofTarget)
	diskHealth   = gauge("disk_health", "The health of a disk over all its paths"+levels, highest, ofDisk)
	mountHealth  = gauge("mount_health", "The health of a mount"+levels, highest, ofMount)
	healthCause  = gauge("health_cause", "Something that is wrong, for as long as it is: 1 degraded, 2 failed.",
		highest, []string{"cause"}, ofTarget, ofMount)

	targetWanted  = gauge("target_paths_wanted", "How many paths a target should have.", sum, ofTarget)
	targetRunning = gauge("target_paths_running", "How many of a target's paths work.", sum, ofTarget)
	diskWanted    = gauge("disk_paths_wanted", "How many paths a disk should have.", sum, ofDisk)
	diskRunning   = gauge("disk_paths_running", "How many of a disk's paths work.", sum, ofDisk)
	diskInfo      = gauge("disk_info", "The device to use for a disk. Always 1.", highest, ofDisk, []string{"device"})

	pathUp         = gauge("path_up", "Whether a path carries I/O, or could take it over.", lowest, ofTarget, ofPorts)
	pathDrained    = gauge("path_drained", "Whether an operator has drained a path.", highest, ofTarget, ofPorts)
	pathDown       = gauge("path_down_seconds", "How long a path has been down, or 0.", highest, ofTarget, ofPorts)
	pathReconnects = counter("path_reconnects_total", "Logins after the loss of a path.", ofTarget, ofPorts)
	pathInfo       = gauge("path_info", "A path's session and state. Always 1.", highest, ofTarget, ofPorts,
		[]string{"session", "state"})

	diskPathUp   = gauge("disk_path_up", "Whether a disk works on a path.", lowest, ofDisk, ofPorts)
	diskPathInfo = gauge("disk_path_info", "A disk's device and ALUA state on a path. Always 1.", highest, ofDisk,
		ofPorts, []string{"device", "alua"})

	ioRequests = counter("io_requests_total", "Completed requests.", ofDisk, ofPorts, ofDirection)
	ioBytes    = counter("io_bytes_total", "The bytes of completed requests.", ofDisk, ofPorts, ofDirection)
	ioTime     = counter("io_latency_seconds_total", "The sum of the requests' latencies.", ofDisk, ofPorts, ofDirection)
	ioErrors   = counter("io_errors_total", "Commands that have failed or timed out.", ofDisk, ofPorts)
)

func (s samples) addHost(state State) {
	s.add(buildInfo, 1, state.Version, runtime.Version())
	s.add(hostHealth, float64(state.Report.Level))
	for _, f := range state.Report.Findings {
		s.add(healthCause, float64(f.Level), string(f.Cause), f.Target, f.Mount)
	}
	for _, m := range state.Report.Mounts {
		s.add(mountHealth, float64(m.Level), m.Path)
	}
}

func (s samples) addTargets(targets map[string]*knownTarget, now time.Time) {
	for name, t := range targets {
		s.add(targetHealth, float64(t.Level), name)
		s.add(targetWanted, float64(t.Wanted), name)
		s.add(targetRunning, float64(t.Running), name)
		for _, p := range t.paths {
			labels := []string{name, p.LocalPort, p.TargetPort}
			s.flag(pathUp, p.Works, labels...)
			s.flag(pathDrained, p.State == backend.Drained, labels...)
			s.add(pathDown, p.timeDown(now).Seconds(), labels...)
			s.add(pathReconnects, float64(p.Total.Reconnects), labels...)
			s.add(pathInfo, 1, append(labels, p.Session, p.State)...)
		}
		for _, d := range t.disks {
			s.addDisk(d)
		}
	}
}

func (s samples) addDisk(d *knownDisk) {
	disk := []string{d.Target, strconv.FormatUint(d.LUN, 10), d.WWID}
	s.add(diskHealth, float64(d.Level), disk...)
	s.add(diskWanted, float64(d.Wanted), disk...)
	s.add(diskRunning, float64(d.Running), disk...)
	s.add(diskInfo, 1, append(disk, d.Device)...)
	for _, p := range d.paths {
		labels := func(more ...string) []string { return slices.Concat(disk, []string{p.LocalPort, p.TargetPort}, more) }
		s.flag(diskPathUp, p.Works, labels()...)
		s.add(diskPathInfo, 1, labels(p.Device, string(p.Access))...)
		s.add(ioRequests, float64(p.Total.Reads), labels("read")...)
		s.add(ioRequests, float64(p.Total.Writes), labels("write")...)
		s.add(ioBytes, float64(p.Total.ReadBytes), labels("read")...)
		s.add(ioBytes, float64(p.Total.WriteBytes), labels("write")...)
		s.add(ioTime, p.Total.ReadTime.Seconds(), labels("read")...)
		s.add(ioTime, p.Total.WriteTime.Seconds(), labels("write")...)
		s.add(ioErrors, float64(p.Total.Errors), labels()...)
	}
}
