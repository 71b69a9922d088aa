package ibsrp

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/session"
)

// Disk is a LUN and its block device. Its text is safe to print.
type Disk struct {
	session.Info
	// Device is a path such as /dev/sdb.
	Device string
	// Offline says that the kernel has given the disk up, and fails all its I/O.
	Offline bool
	// Standby says that ALUA keeps I/O off this path, as far as the kernel knows.
	Standby bool
	// Access is the ALUA state. It is empty if the kernel has no handler for that on the disk.
	Access string
}

// IsStandby reports whether an ALUA state, as sysfs spells it, keeps I/O off a path.
func IsStandby(access string) bool {
	return slices.Contains([]string{"standby", "unavailable", "offline"}, access)
}

// unit returns the directory of one logical unit.
func (d Driver) unit(s Session, lun uint64) *sysfs.Dir {
	address := strings.TrimPrefix(s.Name, "host") + ":0:0"
	return d.class("scsi_host", s.Name, "device", "target"+address, address+":"+strconv.FormatUint(lun, 10))
}

// rawAttribute returns a binary attribute, which is empty if it cannot be read.
func rawAttribute(dir *sysfs.Dir, name string) []byte {
	b, _ := os.ReadFile(filepath.Join(dir.Path, name))
	return b
}

// units returns the directories of a session's logical units, by LUN.
func (d Driver) units(s Session) (numbers []uint64, dirs map[uint64]*sysfs.Dir) {
	address := strings.TrimPrefix(s.Name, "host") + ":0:0"
	target := d.class("scsi_host", s.Name, "device", "target"+address)
	dirs = make(map[uint64]*sysfs.Dir)
	for _, name := range target.List("", address+":*") {
		if n, err := strconv.ParseUint(name[len(address)+1:], 10, 64); err == nil {
			numbers = append(numbers, n)
			dirs[n] = sysfs.At(target.Path, name)
		}
	}
	return numbers, dirs
}

// Disks returns the disks that a session has now, and the LUNs of those that are yet to get their block devices.
func (d Driver) Disks(s Session) (disks []Disk, awaited []uint64) {
	numbers, dirs := d.units(s)
	for _, n := range numbers {
		unit := dirs[n]
		if !isDiskUnit(unit) {
			continue
		}
		if disk, ok := d.readDisk(n, unit); ok {
			disks = append(disks, disk)
		} else {
			awaited = append(awaited, n)
		}
	}
	return disks, awaited
}

// isDiskUnit reports whether the sd driver takes a unit.
func isDiskUnit(unit *sysfs.Dir) bool {
	inquiry := rawAttribute(unit, "inquiry") // its first byte has the qualifier and the type
	return len(inquiry) > 0 && slices.Contains([]byte{0x00, 0x07, 0x0e, 0x14}, inquiry[0])
}

func (d Driver) readDisk(number uint64, unit *sysfs.Dir) (Disk, bool) {
	names := unit.List("block", "*")
	if len(names) == 0 {
		return Disk{}, false
	}
	block := sysfs.At(unit.Path, "block", names[0])
	disk := Disk{Device: "/dev/" + names[0], Info: session.Info{
		Number: number, Size: 512 * int64(block.Number("size")), BlockSize: int(block.Number("queue/logical_block_size")),
		WWID: wire.Text([]byte(unit.Text("wwid"))), Vendor: wire.Printable(unit.Text("vendor")),
		Product: wire.Printable(unit.Text("model")), ReadOnly: block.Number("ro") != 0,
	}}
	disk.Offline = unit.Text("state") == "offline"
	disk.Access = unit.Text("access_state")
	disk.Standby = IsStandby(disk.Access)
	return disk, block.Err == nil && sysfs.At(d.Root).Has(disk.Device)
}

// AwaitDisks waits until every disk of a session can be opened. After an error it returns those that are there.
func (d Driver) AwaitDisks(ctx context.Context, s Session) (disks []Disk, err error) {
	err = poll(ctx, "the block devices of "+s.Name, func() (bool, error) {
		var awaited []uint64
		disks, awaited = d.Disks(s)
		if !d.exists(s) {
			disks = nil
			return false, errors.New("the kernel has removed the session")
		}
		// The node appears a moment before it opens. Opening one whose path is down could hang.
		return len(awaited) == 0 && (s.State != Running || !slices.ContainsFunc(disks, d.notYetOpenable)), nil
	})
	return disks, err
}

// Protect makes a session's disks read-only, if its login asked for that.
func (d Driver) Protect(s Session, disks []Disk) error {
	for i, disk := range disks {
		if !s.ReadOnly() || disk.ReadOnly {
			continue
		}
		if err := d.Block(disk.Device).Protect(); err != nil {
			return err
		}
		disks[i].ReadOnly = true
	}
	return nil
}

// ProtectMaps makes the maps of a read-only session's disks read-only too, unless they have a writable path.
// A map would pass writes on to a path that only this host has protected.
func (d Driver) ProtectMaps(s Session) (err error) {
	if !s.ReadOnly() {
		return nil
	}
	writable := func(path string) bool { return d.Block(path).Sysfs().Number("ro") == 0 }
	disks, _ := d.Disks(s)
	for _, disk := range disks {
		m, mapped := multipath.MapOn(d.Block(disk.Device))
		if mapped && m.Ready() && !m.ReadOnly() && !slices.ContainsFunc(m.Paths(), writable) {
			err = errors.Join(err, m.Protect())
		}
	}
	return err
}

// notYetOpenable reports whether the disk has a device node that cannot be opened yet.
func (d Driver) notYetOpenable(disk Disk) bool {
	return !disk.Offline && errors.Is(d.Block(disk.Device).Touch(), unix.ENXIO)
}

// Block returns one of the machine's block devices.
func (d Driver) Block(path string) blockdev.Device { return blockdev.Device{Root: d.Root, Path: path} }
