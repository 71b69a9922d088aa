package blockdev

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// inspectors is the programs that open every disk, but only to look at it.
var inspectors = []string{"multipathd", "(udev-worker)", "systemd-udevd", "udevd", "scsi_id"}

// Openers returns the loop devices on some disks of one machine and on their partitions, and the other processes that
// have those open. It leaves out multipathd, udev and the programs of its rules, and those with the ignored names.
func Openers(disks []Device, ignored ...string) map[Device]Uses {
	found := make(map[Device]Uses)
	if len(disks) == 0 {
		return found
	}
	root, diskOf := disks[0].Root, make(map[string]Device)
	for _, disk := range disks {
		for _, part := range disk.withPartitions() {
			diskOf[part.Path] = disk
			diskOf[part.Name()] = disk // without udev, that is a node of its own
		}
	}
	note := func(path, how string) {
		disk, wanted := diskOf[path]
		use := Use{Device: Device{root, path}, How: how}
		if wanted && !slices.Contains(found[disk], use) {
			found[disk] = append(found[disk], use)
		}
	}
	blocks := sysfs.At(root, "/sys/class/block")
	for _, loop := range blocks.List("", "loop*") {
		note(blocks.Text(loop+"/loop/backing_file"), "is beneath /dev/"+loop)
	}
	for _, p := range otherProcesses(root) {
		if slices.Contains(inspectors, p.name) || slices.Contains(ignored, p.name) {
			continue
		}
		for _, fd := range p.dir.List("fd", "*") {
			path, _ := os.Readlink(filepath.Join(p.dir.Path, "fd", fd)) // unlike a stat, it cannot hang
			if _, wanted := diskOf[path]; wanted && !slices.Contains(inspectors, p.parentName(root)) {
				note(path, "is open in "+p.String())
			}
		}
	}
	return found
}

// openersOfStack returns the openers of d, its partitions and all that is built on them.
func (d Device) openersOfStack() (uses Uses) {
	stack := d.Stack()
	openers := Openers(stack)
	for _, device := range stack {
		uses = append(uses, openers[device]...)
	}
	return uses
}

// Our choices: how long a program may keep a device open just to look at it, and how often that is checked.
const (
	lookTime = 2 * time.Second
	lookPoll = 200 * time.Millisecond
)

// StaysOpen reports whether open is still true after a short wait. The programs that udev's rules start open a device
// for a moment after each unmount or write.
func StaysOpen(ctx context.Context, open func() bool) bool {
	for began := time.Now(); open(); ctxtime.Sleep(ctx, lookPoll) {
		if ctx.Err() != nil || time.Since(began) >= lookTime {
			return true
		}
	}
	return false
}

// mountsElsewhere returns the mounts of d and its stack in other namespaces, such as those of containers.
func (d Device) mountsElsewhere() (uses Uses) {
	seen := make(map[string]bool)
	parts := d.Stack()
	for _, p := range otherProcesses(d.Root) {
		namespace, err := os.Readlink(filepath.Join(p.dir.Path, "ns/mnt"))
		if err != nil || seen[namespace] {
			continue
		}
		seen[namespace] = true
		mounts := readMounts(d.Root, p.id)
		for _, part := range parts {
			if m := part.mountIn(mounts); m != nil {
				how := fmt.Sprintf("is mounted on %s in the namespace of %v", m.Mountpoint, p)
				uses = append(uses, Use{Device: part, How: how})
			}
		}
	}
	return uses
}

type process struct {
	id, name string
	dir      *sysfs.Dir
}

func (p process) String() string {
	return fmt.Sprintf("process %s (%s)", p.id, cmp.Or(p.name, "ended"))
}

// parentName is empty if the process has ended.
func (p process) parentName(root string) string {
	_, rest, _ := strings.Cut(p.dir.Text("status"), "\nPPid:")
	id, _, _ := strings.Cut(rest, "\n")
	return nameOf(sysfs.At(root, "/proc", strings.TrimSpace(id)))
}

func otherProcesses(root string) (processes []process) {
	for _, id := range sysfs.At(root, "/proc").List("", "[0-9]*") {
		if id != strconv.Itoa(os.Getpid()) {
			dir := sysfs.At(root, "/proc", id)
			processes = append(processes, process{id, nameOf(dir), dir})
		}
	}
	return processes
}

// nameOf returns a process's name. One that was started through /proc/self/exe has it only in its arguments.
func nameOf(dir *sysfs.Dir) string {
	name := dir.Text("comm")
	if name == "exe" {
		name, _, _ = strings.Cut(dir.Text("cmdline"), "\x00")
	}
	return name
}
