package kmod

import (
	"context"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// adapter matches the aliases of network and InfiniBand adapters, and of the functions that their drivers add.
var adapter = lazyregexp.New(`^(pci:.*bc(02sc..|0Csc06)i..$|virtio:d00000001|auxiliary:|xen:vif|vmbus:)`)

// Coldplug loads the drivers of the adapters that have none, as far as there are modules for them.
// It obeys the blacklist.
func Coldplug(ctx context.Context) (failures []error) {
	tried := make(map[string]bool)
	for more := true; more; { // a driver may add devices
		more = false
		for _, bus := range []string{"pci", "virtio", "auxiliary", "xen", "vmbus"} {
			devices := sysfs.At("/sys/bus", bus, "devices")
			for _, name := range devices.List("", "*") {
				alias := Alias(sysfs.At(devices.Path, name))
				if tried[alias] || !adapter.MatchString(alias) || devices.Has(name+"/driver") {
					continue
				}
				tried[alias] = true
				for _, module := range running.Resolve(alias) {
					if Blacklisted("/", module) {
						continue
					}
					if err := Load(ctx, module); err != nil {
						failures = append(failures, err)
					}
					more = true
				}
			}
		}
	}
	return failures
}
