package localport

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

// Watcher follows the state of the InfiniBand ports. To read them is slow, as each slot of a P_Key table is a file.
// So it reads them only when one of a few indicator attributes has changed.
type Watcher struct {
	local *Ports
	ports []ioc.Port
	read  time.Time
	// indicators names those attributes, and values holds what they were before the ports were read.
	indicators, values []string
	devices            []string
}

// Watch returns a watcher, which the caller must close.
func (p *Ports) Watch() *Watcher { return &Watcher{local: p} }

// Close stops offering what w has read to [Ports.UseWatched].
func (w *Watcher) Close() { w.local.env.Shared.watched.Store(nil) }

// Current returns what [Ports.Fabric] would.
func (w *Watcher) Current(ctx context.Context) []ioc.Port {
	class := sysfs.At(w.local.env.Root, "sys/class/infiniband")
	devices := class.List("", "*")
	broken := slices.ContainsFunc(w.ports, func(p ioc.Port) bool { return p.Err == nil && p.MADs.Err() != nil })
	if w.local.via.Sim == 0 && !broken && time.Since(w.read) < portReadTime &&
		slices.Equal(devices, w.devices) && slices.Equal(readAll(class, w.indicators), w.values) {
		return w.ports
	}
	w.devices, w.indicators = devices, indicatorsOf(class, devices)
	w.values = readAll(class, w.indicators)
	w.ports, w.read = w.local.readFabric(ctx, true), time.Now()
	if slices.ContainsFunc(w.ports, func(p ioc.Port) bool { return !Awaitable(p) }) {
		w.read = time.Time{} // sysfs will not show when it can be opened again
	}
	return w.ports
}

// indicatorsOf names the attributes that change when a port does.
// They include the P_Keys up to the first free slot, which is where a subnet manager puts a new one.
func indicatorsOf(class *sysfs.Dir, devices []string) (names []string) {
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

// UseWatched takes the list of adapters from the process's running [Watcher], if there is one.
// It must not run at the same time as any other method.
func (p *Ports) UseWatched() {
	infos := p.env.Shared.watched.Load()
	if infos == nil {
		return
	}
	adapters := p.newAdapters(*infos)
	p.adapters.Store(new(func() []Adapter { return adapters }))
}
