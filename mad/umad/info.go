// Package umad provides a [mad.Port] on an InfiniBand or RoCE port that Linux drives, through /dev/infiniband/umad*.
package umad

import (
	"errors"
	"fmt"
	"iter"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/mdlayher/netlink"

	"github.com/srpinit/srpinit/internal/linux/gidtable"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/mad"
)

// The reasons why a port cannot be used.
var (
	ErrDown     = errors.New("the port is down")
	ErrNoSM     = errors.New("no subnet manager has configured the port")
	ErrNoDevice = errors.New("the port has no umad device")
)

// Info is what sysfs said of a port when it was read.
type Info struct {
	Device   string
	Number   int
	NodeGUID mad.GUID
	// RoCE says that the link is Ethernet, which has no LIDs and no subnet manager. It is also set on iWARP.
	RoCE bool
	LID  mad.LID
	// GID is the first in the port's table. Its low half is the port's GUID.
	GID mad.GID
	// SM is the address of the subnet manager.
	SM mad.Addr
	// PKeys is the port's table, in which a free slot has key 0 or 0x8000.
	PKeys []mad.PKey

	root     string
	state    uint64
	physical string
}

// Ports returns this machine's RDMA ports. root holds sys and dev, and so is usually "/".
// A port that cannot be read hides no other. SMI sub-devices are left out, as they reach no SA and no target.
func Ports(root string) ([]Info, error) { return ports(root, describeDevices) }

func ports(root string, describe func() ([]netlink.Message, error)) (ports []Info, err error) {
	class := sysfs.At(root, "sys/class/infiniband")
	smi := sync.OnceValue(func() map[string]bool { return smiDevices(describe) })
	for _, device := range class.List("", "*") {
		for _, name := range class.List(device+"/ports", "[0-9]*") {
			if mayBeSMI(sysfs.At(class.Path, device, "ports", name)) && smi()[device] {
				continue
			}
			number, _ := strconv.Atoi(name)
			if info, failure := read(root, device, number); failure != nil {
				err = errors.Join(err, failure)
			} else {
				ports = append(ports, info)
			}
		}
	}
	return ports, errors.Join(class.Err, err)
}

func read(root, device string, number int) (Info, error) {
	i := Info{root: root, Device: device, Number: number}
	d := i.dir()
	i.NodeGUID = sysfs.Parse(d, "../../node_guid", hexid.Parse[mad.GUID])
	i.state = d.Number("state")
	i.physical = d.Text("phys_state")
	i.RoCE = d.Text("link_layer") == "Ethernet"
	i.LID = mad.LID(d.Number("lid"))
	i.SM = mad.Addr{LID: mad.LID(d.Number("sm_lid")), SL: uint8(d.Number("sm_sl"))}
	if d.Has("gids/0") { // an adapter with RoCE off has none
		i.GID = sysfs.Parse(d, "gids/0", hexid.GID)
	}
	for _, slot := range d.List("pkeys", "*") {
		i.PKeys = append(i.PKeys, mad.PKey(d.Number("pkeys/"+slot)))
	}
	return i, d.Err
}

func (i Info) dir() *sysfs.Dir {
	return sysfs.At(i.root, "sys/class/infiniband", i.Device, "ports", strconv.Itoa(i.Number))
}

// String returns the port's name, such as mlx5_0:1.
func (i Info) String() string { return fmt.Sprintf("%s:%d", i.Device, i.Number) }

// Err returns nil if the port is active, and otherwise wraps [ErrDown] or [ErrNoSM].
func (i Info) Err() error {
	const down, active = 1, 4
	switch {
	case i.state <= down:
		return fmt.Errorf("%w (physical state %s)", ErrDown, i.physical)
	case i.state < active || !i.RoCE && (i.SM.LID == 0 || i.LID == 0):
		return ErrNoSM
	}
	return nil
}

// Addresses yields the GIDs that a port can send RoCEv2 from, which are its IP addresses.
// Each slot of the table is a file to read.
func (i Info) Addresses() iter.Seq[mad.GID] {
	return func(yield func(mad.GID) bool) {
		if !i.RoCE {
			return
		}
		for entry := range gidtable.Read(i.dir().Path) {
			if entry.Type == gidtable.RoCEv2 && !yield(entry.GID) {
				return
			}
		}
	}
}

// entryOf returns where the GID table has source: for RoCEv2, or else for RoCE v1.
func (i Info) entryOf(source mad.GID) (found gidtable.Entry, err error) {
	err = fmt.Errorf("%v is not a RoCE address of %v", mad.Addr{GID: source}, i)
	for entry := range gidtable.Read(i.dir().Path) {
		if entry.GID != source {
			continue
		}
		if entry.Type == gidtable.RoCEv2 {
			return entry, nil
		}
		found, err = entry, nil
	}
	return found, err
}

// node returns the path of the port's character device.
func (i Info) node() (string, error) {
	const abi = 5
	class := sysfs.At(i.root, "sys/class/infiniband_mad")
	for _, name := range class.List("", "umad*") {
		if class.Text(name+"/ibdev") != i.Device || class.Number(name+"/port") != uint64(i.Number) {
			continue
		}
		if version := class.Number("abi_version"); version != abi {
			return "", errors.Join(fmt.Errorf("the kernel's umad has ABI version %d, not %d", version, abi), class.Err)
		}
		return filepath.Join(i.root, "dev/infiniband", name), nil
	}
	return "", errors.Join(ErrNoDevice, class.Err)
}
