package ibsrp

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// Request is one path to log in on.
type Request struct {
	Port   Port
	Target login.Target
	// Identity has the GUIDs that the kernel will use, which cannot be chosen.
	Identity login.Identity
	// Dest selects RDMA CM, from Source if that is valid. Otherwise the login is by IB CM, to Target.Addr.
	Dest   netip.AddrPort
	Source netip.Addr
	// Options is the decimal keys.
	Options map[string]int
	Timers  config.Timers
	Timeout time.Duration
	// ReadOnly and LUNs are applied after the kernel's scan, as it has no such keys. No LUNs means all.
	ReadOnly bool
	LUNs     []uint64
	// Discovered says that the target has answered device management.
	Discovered bool
	// Pinged says that it has answered a ping, which is tried only on iWARP.
	Pinged bool
	// Trial says that the caller will log out at once. If it gives up or dies during the login, [Helper] logs out.
	Trial bool
}

// Address returns the destination as a user would name it.
func (r Request) Address() string {
	if r.Dest.IsValid() {
		return r.Dest.String()
	}
	return r.Target.Addr.GID.String()
}

func (r Request) pkey() mad.PKey { return cmp.Or(r.Target.Addr.PKey, ib.DefaultPKey) }

// session returns the fields of a session that r would make, as far as sysfs shows them.
func (r Request) session() Session {
	s := Session{Port: r.Port, IOCGUID: r.Target.IOCGUID, IDExt: r.Target.IDExt}
	if !r.Dest.IsValid() {
		s.DGID = r.Target.Addr.GID
	}
	return s
}

// sizeKey comes last in a line, because older kernels stop at it.
const sizeKey = "max_it_iu_size"

// Line returns what to write to add_target. It checks all of it, because the kernel overlooks missing keys.
func (r Request) Line() (string, error) {
	t := r.Target
	items := []string{"id_ext=" + t.IDExt.String(), "ioc_guid=" + t.IOCGUID.String()}
	switch {
	case r.Source.Is6():
		items = append(items, "src=["+r.Source.String()+"]")
	case r.Source.Is4():
		items = append(items, "src="+r.Source.String())
	}
	switch {
	case r.Dest.IsValid():
		items = append(items, "dest="+r.Dest.String())
	case t.Addr.GID == mad.GID{}:
		return "", errors.New("the target has no dgid")
	default:
		items = append(items, fmt.Sprintf("dgid=%v,pkey=%04x,service_id=%v", t.Addr.GID, uint16(r.pkey()), t.Service))
	}
	if _, _, err := r.Identity.PortIDs(t); err != nil {
		return "", err
	}
	if t.Class != ioc.ClassSRP {
		items = append(items, fmt.Sprintf("io_class=%04x", uint16(t.Class)))
	}
	if ext := r.Identity.Extension(t); ext != 0 {
		items = append(items, "initiator_ext="+ext.String())
	}
	for _, key := range slices.Sorted(maps.Keys(r.Options)) {
		if key != sizeKey {
			items = append(items, fmt.Sprintf("%s=%d", key, r.Options[key]))
		}
	}
	if size := r.Options[sizeKey]; size != 0 {
		items = append(items, fmt.Sprintf("%s=%d", sizeKey, size))
	}
	line := strings.Join(items, ",")
	_, err := config.ParseTarget(line)
	return line, err
}
