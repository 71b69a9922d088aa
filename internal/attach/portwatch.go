package attach

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/ioc"
)

// portReadTime is our choice: how old a watch lets its view of the local ports get, if it sees no change.
const portReadTime = 5 * time.Minute

// portWatch gives a watch the local ports. To read them is slow, as each slot of a P_Key table
// is a file. So it reads them only when one of the few attributes has changed that tell.
type portWatch struct {
	*Host
	ports []ioc.Port
	read  time.Time
	// telling is those attributes, and values what they were before the ports were read.
	telling, values []string
	devices         []string
}

func (w *portWatch) current(ctx context.Context) []ioc.Port {
	class := sysfs.At(w.driver.Root, "sys/class/infiniband")
	devices := class.List("", "*")
	broken := slices.ContainsFunc(w.ports, func(p ioc.Port) bool { return p.Err == nil && p.MADs.Err() != nil })
	if w.via.sim == 0 && !broken && time.Since(w.read) < portReadTime &&
		slices.Equal(devices, w.devices) && slices.Equal(readAll(class, w.telling), w.values) {
		return w.ports
	}
	w.devices, w.telling = devices, tellingAttributes(class, devices)
	w.values = readAll(class, w.telling)
	w.ports, w.read = w.fabricPorts(ctx, true), time.Now()
	if slices.ContainsFunc(w.ports, func(p ioc.Port) bool { return !awaitable(p) }) {
		w.read = time.Time{} // it could not be opened, which sysfs will not show mended
	}
	return w.ports
}

// tellingAttributes has the P_Keys up to the first free slot, which is where a subnet manager puts a new one.
func tellingAttributes(class *sysfs.Dir, devices []string) (names []string) {
	for _, device := range devices {
		for _, number := range class.List(device+"/ports", "[0-9]*") {
			port := fmt.Sprintf("%s/ports/%s/", device, number)
			names = append(names, port+"state", port+"lid", port+"sm_lid")
			for slot := 0; class.Has(port + "pkeys/" + strconv.Itoa(slot)); slot++ {
				names = append(names, port+"pkeys/"+strconv.Itoa(slot))
				if class.Number(names[len(names)-1])&0x7fff == 0 {
					break
				}
			}
		}
	}
	return names
}

func readAll(dir *sysfs.Dir, names []string) (values []string) {
	for _, name := range names {
		values = append(values, dir.Text(name))
	}
	return values
}

// PrepareLogins starts what a later login through the kernel needs, so that it is quick.
func (h *Host) PrepareLogins() { h.driver.PrepareLogins() }

// useWatchedPorts has a new host take the local ports from a running watch, if there is one.
func (h *Host) useWatchedPorts() {
	infos := h.ports.watched.Load()
	if infos == nil {
		return
	}
	var adapters []adapter
	for _, info := range *infos {
		adapters = append(adapters, adapter{info})
	}
	h.adapters = func() []adapter { return adapters }
}
