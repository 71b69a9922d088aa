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
	"time"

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
	// Loaded, if set, stands in for the modules other than ib_srp and sd_mod.
	Loaded func(module string) error
	// PingError is the outcome of every ping.
	PingError error
	// NoDisks leaves only the controller.
	NoDisks bool
	// FlushErrors fails the flushes of some devices, such as sda.
	FlushErrors map[string]error
	// Silent leaves the commands of Send unanswered.
	Silent bool
	stuck  []*os.File
	// AnswerTime is how long Send takes otherwise.
	AnswerTime time.Duration

	mu             sync.Mutex
	units          map[uint64]Unit // nil until they are changed
	batches        []ibsrp.Batch
	log            []ibsrp.Message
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
	if k.Loaded != nil {
		return k.Loaded(module)
	}
	return fmt.Errorf("no module %s", module)
}

// Ping implements [ibsrp.Kernel].
func (k *Kernel) Ping(context.Context, netip.Addr, netip.Addr) error { return k.PingError }

// Flush implements [ibsrp.Kernel].
func (k *Kernel) Flush(_ context.Context, paths []string) (results []error) {
	for _, path := range paths {
		err := k.FlushErrors[filepath.Base(path)]
		if err == nil {
			err = blockdev.FlushHere(path)
		}
		results = append(results, err)
	}
	return results
}

// Log implements [ibsrp.Kernel].
func (k *Kernel) Log(oldest bool) func() []string {
	k.mu.Lock()
	defer k.mu.Unlock()
	from := len(k.log)
	if oldest {
		from = 0
	}
	return func() (texts []string) {
		for _, m := range k.Messages()[from:] {
			texts = append(texts, m.Text)
		}
		return texts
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
	parent := filepath.Dir(path)
	dir, attribute := filepath.Base(parent), filepath.Base(path)
	if attribute == "add_target" {
		return k.addTarget(ctx, dir, value)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case attribute == "scan":
		return k.scanLocked(dir, strings.TrimPrefix(value, "0 0 "))
	case attribute == "rescan":
		return k.unitsLocked()[lunOf(dir)].show(Tree(parent))
	case attribute == "delete" && strings.HasPrefix(dir, "port-"):
		host := strings.TrimSuffix(strings.TrimPrefix(dir, "port-"), ":1")
		return errors.Join(os.RemoveAll(parent), k.discard(filepath.Join(string(k.Tree), "sys/class/scsi_host/host"+host)))
	case attribute == "delete":
		return k.discard(parent)
	}
	return nil
}

// discard renames a directory, so that no later one gets its inode.
func (k *Kernel) discard(dir string) error {
	gone, err := os.MkdirTemp(string(k.Tree), "gone")
	if err != nil {
		return err
	}
	return os.Rename(dir, gone+"/dir")
}

// DeleteDisk removes a host's disk until the next scan, as a write to its delete attribute does.
func (k *Kernel) DeleteDisk(host string) error { return k.discard(k.unitDir(host, 1)) }

func (k *Kernel) addTarget(ctx context.Context, dir, line string) (err error) {
	var log []string
	if k.Refuse != nil {
		log, err = k.Refuse(ctx, line)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.lines = append(k.lines, dir+" "+line)
	for _, text := range log {
		k.log = append(k.log, ibsrp.Message{Time: time.Now(), Text: text})
	}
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
		text := fmt.Sprintf("scsi host%d: ib_srp: new target: id_ext %s ioc_guid %s sgid :: dest %v", n,
			keys["id_ext"], keys["ioc_guid"], dest.Addr())
		k.log = append(k.log, ibsrp.Message{Time: time.Now(), Text: text})
	} else {
		items = append(items, "orig_dgid "+groups(keys["dgid"]), "pkey 0x"+keys["pkey"], "service_id 0x"+keys["service_id"])
	}
	return k.addHostLocked(n, items)
}

func (k *Kernel) addHostLocked(n int, items []string) error {
	name := fmt.Sprint("host", n)
	host := "sys/class/scsi_host/" + name
	return errors.Join(
		k.Put(fmt.Sprintf("sys/class/srp_remote_ports/port-%d:1", n), "state running", "failed_reconnects 0",
			"reconnect_delay 10", "fast_io_fail_tmo 15", "dev_loss_tmo 600"),
		Tree(k.unitDir(name, 0)).Put("", "inquiry \x0c", "delete"),
		k.Put(host, items...),
		k.scanLocked(name, "-"),
		k.Put(host, "proc_name ib_srp"),
	)
}
