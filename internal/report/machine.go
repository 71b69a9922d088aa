package report

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Machine is where the parts are that no srpinit command prints.
type Machine struct {
	// Root has sys, dev, proc, etc and run.
	Root string
	Dir  rundir.Dir
}

// Parts returns the system's facts, the records, the logs, the ports, the disks and the multipath maps.
func (m Machine) Parts() []Part {
	journal := Command{Args: []string{
		"journalctl", "--no-pager", "--output=short-iso-precise", "--lines=20000", "--unit=srpinit*",
		"--unit=multipathd.service", "--unit=srp_daemon*",
	}}
	parts := []Part{
		generated("system.txt", "the kernel, the distribution and the daemon's processes", m.writeSystem),
		tree("records/kernel", filepath.Join(m.Root, "run/srpinit/kernel"), "*"),
		journal.Part("logs/journal.txt", "the journal of srpinit, multipathd and srp_daemon"),
		generated("logs/kernel.txt", "the kernel's errors, and its lines about storage",
			func(ctx context.Context, w io.Writer) error {
				return writeKernelLog(ctx, w, filepath.Join(m.Root, "dev/kmsg"))
			}),
		generated("ports/addresses.txt", "the IP addresses", writeAddresses),
		generated("mounts.txt", "the mounted block devices", m.writeMounts),
		m.multipathd("topology"),
		m.multipathd("paths"),
		tree("etc", filepath.Join(m.Root, "etc"), "multipath.conf", "multipath/conf.d/*.conf", "multipath/bindings",
			"multipath/wwids", "srp_daemon.conf"),
	}
	return append(append(parts, m.daemonParts()...), m.sysfsParts()...)
}

func (m Machine) daemonParts() []Part {
	if m.Dir == "" {
		return nil
	}
	// run_dir may name a directory that has other things too, so this takes only what srpinit puts there.
	records := tree("records/daemon", string(m.Dir), "sessions/*.json", "sessions/*.clean", "up/*.json", "held/*",
		"drained/*.json")
	parts := []Part{records, File("logs/daemon.log", m.Dir.Log())}
	if pid := m.Dir.Resident(); pid != "" { // an administrator may have sent its log to a file
		parts = append(parts, File("logs/daemon-stderr.log", filepath.Join("/proc", pid, "fd/2")))
	}
	return parts
}

// sysfsParts names its attributes, as reading some others sends a command to the device.
func (m Machine) sysfsParts() []Part {
	return []Part{
		attributes("ports/rdma.txt", "the RDMA adapters and their ports", m.Root,
			group{"sys/class/infiniband/*", "node_guid node_desc hca_type board_id fw_ver"},
			group{
				"sys/class/infiniband/*/ports/*",
				"state phys_state link_layer rate lid sm_lid gids/* gid_attrs/ndevs/* gid_attrs/types/* pkeys/* counters/*",
			}),
		attributes("ports/network.txt", "the network interfaces", m.Root, group{
			"sys/class/net/*",
			"operstate carrier carrier_changes mtu speed address statistics/?x_packets statistics/?x_errors " +
				"statistics/?x_dropped",
		}),
		attributes("disks.txt", "the kernel's SRP hosts, SCSI devices and parameters", m.Root,
			group{"sys/class/srp_remote_ports/*", "state port_id reconnect_delay *_tmo failed_reconnects"},
			group{"sys/class/scsi_host/*", "proc_name state id_ext ioc_guid service_id pkey ?gid local_ib_* ch_count"},
			group{
				"sys/class/scsi_device/*/device",
				"vendor model rev wwid state timeout queue_depth dh_state access_state io*_cnt block/*",
			},
			group{"sys/module/ib_srp/parameters", "*"}),
		attributes("multipath/maps.txt", "the device-mapper devices, with what is below and above them", m.Root,
			group{"sys/block/dm-*", "dm/name dm/uuid dm/suspended size ro inflight slaves/* holders/*"}),
	}
}

func (m Machine) multipathd(topic string) Part {
	return generated("multipath/"+topic+".txt", "multipathd show "+topic, func(ctx context.Context, w io.Writer) error {
		text, err := multipath.Daemon{Root: m.Root}.Show(ctx, topic)
		if errors.Is(err, multipath.ErrNotRunning) {
			return absentError{err}
		}
		if err == nil {
			fmt.Fprintln(w, text)
		}
		return err
	})
}

func (m Machine) writeSystem(_ context.Context, w io.Writer) error {
	root := sysfs.At(m.Root)
	fmt.Fprintln(w, "kernel:", root.Text("proc/version"))
	for line := range strings.Lines(root.Text("etc/os-release")) {
		if name, found := strings.CutPrefix(line, "PRETTY_NAME="); found {
			fmt.Fprintln(w, "distribution:", strings.Trim(name, "\"\n"))
		}
	}
	uptime, _, _ := strings.Cut(root.Text("proc/uptime"), " ")
	fmt.Fprintln(w, "seconds since the boot:", uptime)
	fmt.Fprintln(w, "load:", root.Text("proc/loadavg"))
	fmt.Fprintln(w, "user ID of this report:", os.Geteuid())
	if m.Dir == "" {
		fmt.Fprintln(w, "There is no run directory, as XDG_RUNTIME_DIR is not set.")
		return nil
	}
	writeProcess(w, "daemon", m.Dir.Daemon())
	writeProcess(w, "resident process", m.Dir.Resident())
	writeProcess(w, "supervisor of the boot", m.Dir.RootSupervisor())
	return nil
}

// writeProcess shows whether a process of srpinit is suspended or stuck, and its flags.
func writeProcess(w io.Writer, role, pid string) {
	if pid == "" {
		fmt.Fprintf(w, "%s: none\n", role)
		return
	}
	process := sysfs.At("/proc", pid)
	fmt.Fprintf(w, "%s: process %s\n", role, pid)
	for line := range strings.Lines(process.Text("status")) {
		key, value, _ := strings.Cut(line, ":")
		if key == "State" || key == "VmRSS" || key == "Threads" {
			fmt.Fprintf(w, "  %s: %s\n", key, strings.TrimSpace(value))
		}
	}
	fmt.Fprintln(w, "  Command:", strings.TrimSpace(strings.ReplaceAll(process.Text("cmdline"), "\x00", " ")))
}

// writeMounts leaves the other file systems out, as their options may have the names of users and servers.
func (m Machine) writeMounts(_ context.Context, w io.Writer) error {
	table, err := os.ReadFile(filepath.Join(m.Root, "proc/self/mountinfo"))
	if errors.Is(err, fs.ErrNotExist) {
		return absentError{err}
	}
	for line := range strings.Lines(string(table)) {
		_, after, _ := strings.Cut(line, " - ")
		fields := strings.Fields(after) // the type, the source and the options
		if len(fields) > 1 && strings.HasPrefix(fields[1], "/dev/") {
			fmt.Fprint(w, line)
		}
	}
	return err
}

func writeAddresses(_ context.Context, w io.Writer) error {
	interfaces, err := net.Interfaces()
	for _, i := range interfaces {
		addresses, unlisted := i.Addrs()
		err = errors.Join(err, unlisted)
		for _, address := range addresses {
			fmt.Fprintln(w, i.Name, address)
		}
	}
	return err
}
