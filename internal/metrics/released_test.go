//go:build !nometrics

package metrics

import (
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// released is what the first release served for the state below. Never edit it: users' alerts depend on it.
const released = `# TYPE srpinit_config_ok gauge
srpinit_config_ok 1
# TYPE srpinit_disk_size_bytes gauge
srpinit_disk_size_bytes{device="/dev/sdb",lun="0",path="host3",wwid="naa.2"} 512
srpinit_disk_size_bytes{device="/dev/ublkb0",lun="1",path="srp0",wwid="naa.1"} 4096
# TYPE srpinit_disk_up gauge
srpinit_disk_up{device="/dev/sdb",lun="0",path="host3",wwid="naa.2"} 0
srpinit_disk_up{device="/dev/ublkb0",lun="1",path="srp0",wwid="naa.1"} 1
# TYPE srpinit_mads_total counter
srpinit_mads_total{event="dropped",port="eth0"} 4
srpinit_mads_total{event="queued",port="eth0"} 5
srpinit_mads_total{event="retried",port="eth0"} 2
srpinit_mads_total{event="sent",port="eth0"} 1
srpinit_mads_total{event="timed_out",port="eth0"} 3
# TYPE srpinit_mount_up gauge
srpinit_mount_up{mount="/mnt/a"} 1
srpinit_mount_up{mount="/mnt/b"} 0
# TYPE srpinit_session_queue_depth gauge
srpinit_session_queue_depth{frontend="kernel",id_ext="0000000000000004",ioc_guid="0000000000000003",path="host3"} 62
srpinit_session_queue_depth{frontend="ublk",id_ext="0000000000000002",ioc_guid="0000000000000001",path="srp0"} 128
# TYPE srpinit_session_reconnects_total counter
srpinit_session_reconnects_total{frontend="kernel",id_ext="0000000000000004",ioc_guid="0000000000000003",path="host3"} 0
srpinit_session_reconnects_total{frontend="ublk",id_ext="0000000000000002",ioc_guid="0000000000000001",path="srp0"} 6
# TYPE srpinit_session_retries gauge
srpinit_session_retries{frontend="kernel",id_ext="0000000000000004",ioc_guid="0000000000000003",path="host3"} 0
srpinit_session_retries{frontend="ublk",id_ext="0000000000000002",ioc_guid="0000000000000001",path="srp0"} 7
# TYPE srpinit_session_up gauge
srpinit_session_up{frontend="kernel",id_ext="0000000000000004",ioc_guid="0000000000000003",path="host3"} 0
srpinit_session_up{frontend="ublk",id_ext="0000000000000002",ioc_guid="0000000000000001",path="srp0"} 1
# TYPE srpinit_sessions_readable gauge
srpinit_sessions_readable 1
# TYPE srpinit_target_up gauge
srpinit_target_up{target="a"} 1
srpinit_target_up{target="b"} 0
`

func TestReleasedSeriesStay(t *testing.T) {
	ours := backend.Attachment{
		Frontend: backend.Ublk, Name: "srp0", Port: "eth0", IOCGUID: 1, IDExt: 2, State: backend.Running,
		QueueDepth: 128, Reconnects: 6, Retries: 7,
		Counters: &mad.Stats{Sent: 1, Retried: 2, TimedOut: 3, Dropped: 4, Queued: 5},
		Disks:    []backend.Disk{{Info: session.Info{Number: 1, WWID: "naa.1", Size: 4096}, Device: "/dev/ublkb0"}},
	}
	kernels := backend.Attachment{
		Frontend: backend.Kernel, Name: "host3", IOCGUID: 3, IDExt: 4, State: "blocked", QueueDepth: 62,
		Disks: []backend.Disk{{Info: session.Info{WWID: "naa.2", Size: 512}, Device: "/dev/sdb"}},
	}
	text := serve(t).scrape(State{
		Sessions: []backend.Attachment{ours, kernels}, Readable: true, ConfigOK: true,
		Steps: []up.Step{
			{Name: "a", Action: up.Keep, Sessions: []backend.Attachment{ours}},
			{Name: "b", Action: up.Keep, Sessions: []backend.Attachment{kernels}},
			{Name: "/mnt/a", Action: up.Mount, IsMount: true},
			{Name: "/mnt/b", Action: up.Fail, IsMount: true},
		},
	})
	var got []string
	for line := range strings.Lines(text) {
		name, _, _ := strings.Cut(strings.Fields(strings.TrimPrefix(line, "# TYPE "))[0], "{")
		if strings.Contains(released, "# TYPE "+name+" ") {
			got = append(got, line)
		}
	}
	slices.Sort(got)
	check.DeepEqual(t, got, slices.Sorted(strings.Lines(released)))
}
