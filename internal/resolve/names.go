package resolve

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Names is all that a service on InfiniBand can be called by.
type Names struct {
	Controller mad.GUID
	IDExt      ioc.Extension
	Port       mad.GID
}

func namesOfTarget(t ioc.Target) Names {
	return Names{t.Controller.GUID, t.Service.IDExt, t.Addr.GID}
}

// hasPortID reports whether id is the target port ID, in the order of either io_class.
func (n Names) hasPortID(id mad.GID) bool {
	current, _ := srp.NewPortID(ioc.ClassSRP, n.IDExt, n.Controller)
	old, _ := srp.NewPortID(ioc.ClassOldSRP, n.IDExt, n.Controller)
	return srp.PortID(id) == current || srp.PortID(id) == old
}

func filter[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(item T) bool { return !keep(item) })
}

// SelectNamed returns the services that a target of [config.FormIOCGUID] names. A GUID is that of a controller
// if there is one, and otherwise that of a port. It stands for a port only if that has one controller:
// otherwise, the GUID of a controller that is away could lead to the disks of the others.
func SelectNamed[T any](all []T, namesOf func(T) Names, t config.Target) ([]T, error) {
	if t.DGID != (mad.GID{}) {
		return filter(all, func(s T) bool { return namesOf(s).Port == t.DGID || namesOf(s).hasPortID(t.DGID) }), nil
	}
	named := filter(all, func(s T) bool { return namesOf(s).Controller == t.IOCGUID })
	if len(named) > 0 || t.IOCGUID == 0 {
		return named, nil
	}
	named = filter(all, func(s T) bool { return namesOf(s).Port.GUID() == t.IOCGUID })
	var controllers []mad.GUID
	for _, s := range named {
		controllers = append(controllers, namesOf(s).Controller)
	}
	slices.Sort(controllers)
	controllers = slices.Compact(controllers)
	if len(controllers) > 1 {
		err := fmt.Errorf("%v is not a controller, but a port with several controllers: %.512s", t.IOCGUID,
			strings.Trim(fmt.Sprint(controllers), "[]"))
		return nil, errcode.Wrap(errcode.NotFound, err,
			fmt.Sprintf("Name one of them, or all by the GID %v.", namesOf(named[0]).Port))
	}
	return named, nil
}

// Named returns those of a scan's services that a target of [config.FormIOCGUID] names, or else why there is none.
func (r *Resolver) Named(found []ioc.Target, t config.Target) ([]ioc.Target, error) {
	named, err := SelectNamed(found, namesOfTarget, t)
	if len(named) > 0 || err != nil {
		return named, err
	}
	const next = "`srpinit list` shows the controllers, their ports and their partitions."
	for _, s := range found {
		if t.IOCGUID != 0 && mad.GUID(s.Service.IDExt) == t.IOCGUID {
			err := fmt.Errorf("%v is not a controller, but an id_ext of controller %v", t.IOCGUID, s.Controller.GUID)
			return nil, errcode.Wrap(errcode.NotFound, err, "Name that controller. --id-ext narrows it to one service.")
		}
		if t.DGID != (mad.GID{}) && s.Addr.GID.GUID() == t.DGID.GUID() {
			err := fmt.Errorf("the fabric has no port %v: the port with that GUID has another subnet prefix", t.DGID)
			return nil, errcode.Wrap(errcode.NotFound, err, fmt.Sprintf("Name it as %v.", s.Addr.GID))
		}
	}
	for _, a := range r.ports.Adapters() {
		if !a.RoCE && (a.GID == t.DGID || a.GID.GUID() == t.IOCGUID) {
			err := fmt.Errorf("%s is this machine's own port %v, not a target", FabricName(t), a)
			return nil, errcode.Wrap(errcode.NotFound, err, next)
		}
	}
	if t.DGID != (mad.GID{}) {
		return nil, errcode.Wrap(errcode.NotFound, fmt.Errorf("the fabric has no target port %v", t.DGID), next)
	}
	err = fmt.Errorf("the fabric has no controller %v, and no target port of that GUID", t.IOCGUID)
	return nil, errcode.Wrap(errcode.NotFound, err, next)
}

// withoutControllers leaves out each controller that one of the GUIDs leads to.
func withoutControllers(found []ioc.Target, guids []mad.GUID) []ioc.Target {
	named := make(map[mad.GUID]bool)
	for _, guid := range guids {
		named[guid] = true
		if slices.ContainsFunc(found, func(s ioc.Target) bool { return s.Controller.GUID == guid }) {
			continue
		}
		for _, s := range found {
			if s.Addr.GID.GUID() == guid {
				named[s.Controller.GUID] = true
			}
		}
	}
	return filter(found, func(s ioc.Target) bool { return !named[s.Controller.GUID] })
}

// NamedGUIDs returns the GUIDs by which t may name a controller, for [Options.Except].
func NamedGUIDs(t config.Target) []mad.GUID {
	switch {
	case t.IOCGUID != 0:
		return []mad.GUID{t.IOCGUID}
	case t.Form == config.FormIOCGUID: // a target port ID has the GUID in either half
		return []mad.GUID{mad.GUID(binary.BigEndian.Uint64(t.DGID[:])), t.DGID.GUID()}
	}
	return nil
}

// FabricName spells a TARGET on InfiniBand by its GID, or else by its GUID.
func FabricName(t config.Target) string {
	if t.DGID != (mad.GID{}) {
		return t.DGID.String()
	}
	return t.IOCGUID.String()
}
