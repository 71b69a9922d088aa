package localport

import (
	"slices"

	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// MissingModules returns the InfiniBand and RoCE modules that belong beside the loaded drivers of the machine at root.
// It leaves out those that are loaded or blacklisted. They need not be installed.
func MissingModules(root string) (modules []string) {
	loaded := sysfs.At(root, "sys/module")
	for cardDriver, d := range companions {
		if !d.IWARP && loaded.Has(cardDriver) && !loaded.Has(d.Module) && !kmod.Blacklisted(root, d.Module) {
			modules = append(modules, d.Module)
		}
	}
	slices.Sort(modules)
	return modules
}
