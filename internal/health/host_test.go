package health

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/session"
)

const (
	lowGID  = "fe800000000000000002c90300000098"
	highGID = "fe800000000000000002c903000000a0"
)

// host is a machine to diagnose.
type host struct {
	Input
	t      *testing.T
	failed []string
	table  []string
}

func newHost(t *testing.T) *host {
	h := &host{t: t, Input: Input{Root: t.TempDir()}}
	h.put("sys/class/infiniband/mlx5_0", "node_guid 1")
	return h
}

// fourPaths has the target "array", with LUN 0 on sda to sdd, and LUN 1 on sde to sdh.
// Each has a map, and that of LUN 1 is mounted on /data.
func fourPaths(t *testing.T) *host {
	h := newHost(t)
	h.Targets = []WantedTarget{{Name: "array", NeedsAdapter: true}}
	for i := range 4 {
		a := backend.Attachment{
			Frontend: backend.Kernel, Name: fmt.Sprint("host", 8+i), Port: fmt.Sprintf("mlx5_%d:1", i/2),
			Address: []string{lowGID, highGID}[i%2], IOCGUID: 2, IDExt: 1, State: backend.Running, Ours: true,
		}
		for lun := range 2 {
			name := fmt.Sprintf("sd%c", 'a'+4*lun+i)
			a.Disks = append(a.Disks, newDisk(uint64(lun), "/dev/"+name))
			h.put("sys/class/block", fmt.Sprintf("%s/holders/dm-%d ", name, lun), fmt.Sprintf("dm-%d/slaves/%s ", lun, name))
		}
		h.attach(a)
	}
	h.put("sys/class/block/dm-0", "dm/uuid mpath-a", "dm/name mpatha", "size 2048")
	h.put("sys/class/block/dm-1", "dm/uuid mpath-b", "dm/name mpathb", "size 2048")
	h.Mounts = []WantedMount{{Path: "/data", Device: "/dev/dm-1"}}
	h.mount("dm-1", "rw", "rw")
	return h
}

// twoAddresses has the target "array" in one session of ours, which uses the first of its two paths.
func twoAddresses(t *testing.T) *host {
	h := newHost(t)
	h.Targets = []WantedTarget{{Name: "array"}}
	local := netip.MustParseAddr("192.0.2.3")
	h.attach(backend.Attachment{
		Frontend: backend.Ublk, Name: "srp0", Port: local.String(), Address: "192.0.2.2:5555", IOCGUID: 2, IDExt: 1,
		State: backend.Running, Ours: true, Disks: []backend.Disk{newDisk(0, "/dev/ublkb0")},
		Paths:      []backend.Path{{Local: local, Address: "192.0.2.2:5555"}, {Local: local, Address: "192.0.2.12:5555"}},
		PathStates: []backend.PathState{{State: backend.Running}, {State: backend.Spare}},
	})
	return h
}

func newDisk(lun uint64, device string) backend.Disk {
	info := session.Info{Number: lun, WWID: fmt.Sprint("naa.600", lun), Size: 1 << 20, BlockSize: 512}
	return backend.Disk{Info: info, Device: device, Access: backend.AccessOptimized}
}

func (h *host) put(dir string, items ...string) {
	check.NoError(h.t, fakesys.Tree(h.Root).Put(dir, items...))
}

func (h *host) remove(path string) { check.NoError(h.t, os.RemoveAll(filepath.Join(h.Root, path))) }

// attach adds a session of the first target.
func (h *host) attach(a backend.Attachment) {
	h.Sessions = append(h.Sessions, a)
	h.Targets[0].Sessions = append(h.Targets[0].Sessions, a.Key())
}

// lose takes a session away, as up's record then shows it.
func (h *host) lose(i int) backend.Attachment {
	a := h.Sessions[i]
	h.Sessions = slices.Delete(h.Sessions, i, i+1)
	missing := MissingPath{Key: a.Key(), LocalPort: a.Port, TargetPort: a.Address}
	h.Targets[0].Missing = append(h.Targets[0].Missing, missing)
	for lun, d := range a.Disks {
		h.remove(fmt.Sprintf("sys/class/block/dm-%d/slaves/%s", lun, filepath.Base(d.Device)))
	}
	return a
}

func (h *host) loseAll() {
	for len(h.Sessions) > 0 {
		h.lose(0)
	}
}

// drainHigh ends the sessions to the target's second port.
func (h *host) drainHigh() {
	drain := resolve.Drain{Port: highGID}
	for _, a := range []backend.Attachment{h.lose(3), h.lose(1)} {
		drain.Paths = append(drain.Paths, resolve.DrainedPath{
			Key: a.Key(), LocalPort: a.Port, TargetPort: a.Address, IOCGUID: a.IOCGUID, IDExt: a.IDExt,
		})
	}
	h.Drains = append(h.Drains, drain)
}

func (h *host) forgetConfig() { h.Targets, h.Mounts = nil, nil }

func (h *host) removeMaps() {
	h.remove("sys/class/block")
	h.table = nil
}

// mount adds an ext4 on /data, with the options of the mount and those of the file system.
func (h *host) mount(device, options, own string) {
	minor := len(h.table)
	link := filepath.Join(h.Root, fmt.Sprint("sys/dev/block/8:", minor))
	check.NoError(h.t, os.RemoveAll(link))
	check.NoError(h.t, os.MkdirAll(filepath.Dir(link), 0o755))
	check.NoError(h.t, os.Symlink("../../class/block/"+device, link))
	h.table = append(h.table, fmt.Sprintf("%d 1 8:%[1]d / /data %s - ext4 /dev/%s %s", minor, options, device, own))
}

// everyPath changes a LUN as each session shows it.
func (h *host) everyPath(lun int, change func(*backend.Disk)) {
	for i := range h.Sessions {
		change(&h.Sessions[i].Disks[lun])
	}
}

func fault(f backend.Fault) func(*backend.Disk) {
	return func(d *backend.Disk) { d.Fault, d.Problem = f, "the backend's words" }
}

func access(state backend.Access) func(*backend.Disk) {
	return func(d *backend.Disk) { d.Access = state }
}

func (h *host) diagnose() Report {
	h.put("proc/self", "mountinfo "+strings.Join(append([]string{"99 1 0:1 / / rw - tmpfs none rw"}, h.table...), "\n"))
	return diagnose(h.Input, func(multipath.Map) ([]string, error) { return h.failed, nil })
}

// outline returns the level, each finding's cause, and each disk's level and paths.
func outline(r Report) string {
	words := []string{r.Level.String() + ":"}
	for _, f := range r.Findings {
		words = append(words, string(f.Cause))
	}
	for _, d := range r.Disks {
		words = append(words, fmt.Sprintf("| %v %d/%d", d.Level, d.Running, d.Wanted))
	}
	return strings.Join(words, " ")
}
