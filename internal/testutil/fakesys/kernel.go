package fakesys

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Kernel implements [ibsrp.Kernel] on a tree. Each target has a controller at LUN 0 and a disk at LUN 1.
type Kernel struct {
	Tree
	// Refuse, if set, may fail a login with an error, and messages for the log.
	Refuse func(ctx context.Context, line string) ([]string, error)
	// NoDisks leaves only the controller.
	NoDisks bool
	// FlushErrors fails the flushes of some devices, such as sda.
	FlushErrors map[string]error

	mu             sync.Mutex
	log            []string
	lines, modules []string
}

// Driver returns a driver of k.
func (k *Kernel) Driver() ibsrp.Driver { return ibsrp.Driver{Root: string(k.Tree), Kernel: k} }

// Lines returns what was written to add_target, each after the name of its directory and a blank.
func (k *Kernel) Lines() []string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.lines)
}

// Modules returns the modules that were loaded.
func (k *Kernel) Modules() []string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.modules)
}

// Load implements [ibsrp.Kernel].
func (k *Kernel) Load(_ context.Context, module string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.modules = append(k.modules, module)
	if class, ok := map[string]string{"ib_srp": "infiniband_srp", "sd_mod": "scsi_disk"}[module]; ok {
		return k.Put("sys/class/"+class, "loaded")
	}
	return fmt.Errorf("no module %s", module)
}

// Flush implements [ibsrp.Kernel].
func (k *Kernel) Flush(_ context.Context, path string) error {
	if err := k.FlushErrors[filepath.Base(path)]; err != nil {
		return err
	}
	return blockdev.FlushHere(path)
}

// Log implements [ibsrp.Kernel].
func (k *Kernel) Log(oldest bool) func() []string {
	k.mu.Lock()
	defer k.mu.Unlock()
	from := len(k.log)
	if oldest {
		from = 0
	}
	return func() []string {
		k.mu.Lock()
		defer k.mu.Unlock()
		return slices.Clone(k.log[from:])
	}
}

// Peers implements [ibsrp.Kernel].
func (k *Kernel) Peers(ibsrp.Port) (peers []netip.AddrPort) {
	for _, host := range k.hosts() {
		if dest, err := netip.ParseAddrPort(k.Get(host + "/.dest")); err == nil && !slices.Contains(peers, dest) {
			peers = append(peers, dest)
		}
	}
	return peers
}

func (k *Kernel) hosts() (dirs []string) {
	for _, name := range sysfs.At(string(k.Tree)).List("sys/class/scsi_host", "host*") {
		dirs = append(dirs, "sys/class/scsi_host/"+name)
	}
	return dirs
}

// AddTarget implements [ibsrp.Kernel]. The write is made in this process, and ends with ctx.
func (k *Kernel) AddTarget(ctx context.Context, w ibsrp.AddTarget, _ *os.File) (func(), error) {
	return func() {}, k.Store(ctx, w.Path(string(k.Tree)), w.Line)
}

// PrepareLogins implements [ibsrp.Kernel].
func (*Kernel) PrepareLogins() {}

// Store implements [ibsrp.Kernel].
func (k *Kernel) Store(ctx context.Context, path, value string) error {
	switch dir := filepath.Base(filepath.Dir(path)); filepath.Base(path) {
	case "add_target":
		return k.addTarget(ctx, dir, value)
	case "scan":
		if unit := k.diskDir(dir); sysfs.At(unit + ".deleted").Has("") {
			return os.Rename(unit+".deleted", unit)
		}
	case "delete":
		host := strings.TrimSuffix(strings.TrimPrefix(dir, "port-"), ":1")
		// Renamed, so that no later host gets its inode.
		gone, err := os.MkdirTemp(string(k.Tree), "gone")
		return errors.Join(err, os.RemoveAll(filepath.Dir(path)),
			os.Rename(filepath.Join(string(k.Tree), "sys/class/scsi_host/host"+host), gone+"/host"))
	}
	return nil
}

// DeleteDisk removes a host's disk until the next scan, as a write to its delete attribute does.
func (k *Kernel) DeleteDisk(host string) error {
	return os.Rename(k.diskDir(host), k.diskDir(host)+".deleted")
}

func (k *Kernel) diskDir(host string) string {
	return fmt.Sprintf("%s/sys/class/scsi_host/%s/device/target%s:0:0/%[3]s:0:0:1", k.Tree, host,
		strings.TrimPrefix(host, "host"))
}

func (k *Kernel) addTarget(ctx context.Context, dir, line string) (err error) {
	var log []string
	if k.Refuse != nil {
		log, err = k.Refuse(ctx, line)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.lines = append(k.lines, dir+" "+line)
	k.log = append(k.log, log...)
	if err != nil {
		return err
	}
	keys := make(map[string]string)
	for item := range strings.SplitSeq(line, ",") {
		key, value, _ := strings.Cut(item, "=")
		keys[key] = value
	}
	unique := dir + keys["id_ext"] + keys["ioc_guid"] + keys["initiator_ext"]
	if slices.ContainsFunc(k.hosts(), func(host string) bool { return k.Get(host+"/.unique") == unique }) {
		return unix.EEXIST
	}
	n := 0
	for slices.Contains(k.hosts(), fmt.Sprint("sys/class/scsi_host/host", n)) {
		n++
	}
	device, port, _ := strings.Cut(strings.TrimPrefix(dir, "srp-"), "-")
	items := []string{
		".unique " + unique, "id_ext 0x" + keys["id_ext"], "ioc_guid 0x" + keys["ioc_guid"],
		"local_ib_device " + device, "local_ib_port " + port,
		"sgid " + k.Get(fmt.Sprintf("sys/class/infiniband/%s/ports/%s/gids/0", device, port)), "can_queue 62", "ch_count 1",
	}
	if dest, err := netip.ParseAddrPort(keys["dest"]); err == nil {
		items = append(items, ".dest "+keys["dest"])
		k.log = append(k.log, fmt.Sprintf("scsi host%d: ib_srp: new target: id_ext %s ioc_guid %s sgid :: dest %v", n,
			keys["id_ext"], keys["ioc_guid"], dest.Addr()))
	} else {
		items = append(items, "orig_dgid "+groups(keys["dgid"]), "pkey 0x"+keys["pkey"], "service_id 0x"+keys["service_id"])
	}
	if err := k.addHost(n, keys["ioc_guid"], items); err != nil || !k.NoDisks {
		return err
	}
	return os.RemoveAll(k.diskDir(fmt.Sprint("host", n)))
}

func (k *Kernel) addHost(n int, wwid string, items []string) error {
	host := fmt.Sprint("sys/class/scsi_host/host", n)
	disk := fmt.Sprintf("sd%c", 'a'+n)
	unit := fmt.Sprintf("%s/device/target%d:0:0/%[2]d:0:0:", host, n)
	return errors.Join(
		k.Put(fmt.Sprintf("sys/class/srp_remote_ports/port-%d:1", n), "state running", "failed_reconnects 0",
			"reconnect_delay 10", "fast_io_fail_tmo 15", "dev_loss_tmo 600"),
		k.Put(unit+"0", "inquiry \x0c", "delete"),
		k.Put(unit+"1", "inquiry \x00", "delete", "timeout 30", "state running", "wwid eui."+wwid, "vendor evil\x1b[2J",
			"model disk"),
		k.Put(unit+"1/block/"+disk, "size 2048", "ro 0", "queue/logical_block_size 4096"),
		k.Put("dev", disk),
		k.Put(host, append(items, "proc_name ib_srp")...),
	)
}
