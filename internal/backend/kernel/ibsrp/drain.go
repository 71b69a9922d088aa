package ibsrp

import (
	"context"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// Saved is how a session was made, beyond its ports and its service. The table of drains stores it.
type Saved struct {
	Dest      netip.AddrPort       `json:"dest,omitzero"`
	Source    netip.Addr           `json:"src,omitzero"`
	PKey      mad.PKey             `json:"pkey,omitempty"`
	ServiceID connection.ServiceID `json:"service_id,string"`
	Class     ioc.Class            `json:"io_class"`

	ReadOnly   bool           `json:"read_only,omitempty"`
	LUNs       []uint64       `json:"luns,omitempty"`
	Timers     config.Timers  `json:"timers"`
	Options    map[string]int `json:"options,omitempty"`
	Discovered bool           `json:"discovered,omitempty"`
}

// Save returns how s was made. Of another program's session, that is only what sysfs shows, and what a
// config file wants of it.
// It fails if the destination is not known.
func (s Session) Save() (saved Saved, ok bool) {
	saved = Saved{PKey: s.PKey, ServiceID: s.ServiceID, Class: ioc.ClassSRP, Timers: autoTimers}
	if s.DGID == (mad.GID{}) {
		dest, err := netip.ParseAddrPort(s.Address())
		if err != nil {
			return saved, false
		}
		saved.Dest = dest
	}
	if s.adopted != nil {
		saved.ReadOnly, saved.LUNs = s.adopted.ReadOnly, s.adopted.LUNs
	}
	if !s.Ours() {
		return saved, true
	}
	saved.Class = s.class()
	r := s.record
	saved.Source, saved.ReadOnly, saved.LUNs = r.Source, r.ReadOnly, r.LUNs
	saved.Timers, saved.Options, saved.Discovered = s.StatedTimers(), r.Options, r.Discovered
	if r.Options == nil && r.MessageSize > 0 { // an earlier release has recorded only this key
		saved.Options = map[string]int{sizeKey: r.MessageSize}
	}
	return saved, true
}

// class returns the io_class that the port IDs of a session of ours show.
func (s Session) class() ioc.Class {
	for _, class := range []ioc.Class{ioc.ClassSRP, ioc.ClassOldSRP} {
		entry := login.Target{IOCGUID: s.IOCGUID, IDExt: s.IDExt, Class: class}
		id := login.Identity{GUID: s.SGID.GUID(), Ext: s.Ext()}
		initiator, target, _ := id.PortIDs(entry) // the class is known
		// A target port ID whose halves are equal fits both classes.
		if target.String() == s.Target && (initiator.String() == s.Initiator || mad.GUID(s.IDExt) != s.IOCGUID) {
			return class
		}
	}
	return ioc.ClassSRP
}

// Request returns the login that makes the session again, but for its local port and its initiator.
// targetPort is as [Session.Address] gave it.
func (saved Saved) Request(controller mad.GUID, idExt ioc.Extension, targetPort string) (Request, error) {
	r := Request{
		Target: login.Target{IOCGUID: controller, IDExt: idExt, Service: saved.ServiceID, Class: saved.Class},
		Dest:   saved.Dest, Source: saved.Source, Options: saved.Options, Timers: saved.Timers,
		ReadOnly: saved.ReadOnly, LUNs: saved.LUNs, Discovered: saved.Discovered,
	}
	if saved.Dest.IsValid() {
		r.Target.Addr.GID = saved.Dest.Addr().As16()
		return r, nil
	}
	gid, err := hexid.GID(targetPort)
	r.Target.Addr = mad.Addr{GID: gid, PKey: saved.PKey}
	r.Target.PortGUID = gid.GUID()
	return r, err
}

// QuiesceDisks is [Driver.Quiesce] for some devices of a session. It flushes them only if the session is running.
func (d Driver) QuiesceDisks(
	ctx context.Context, s Session, devices []string, force bool, flushes *Flushes,
) (release func(), err error) {
	disks, _ := d.Disks(s)
	var flushed []string
	byDevice := make(map[string]Disk)
	for _, disk := range disks {
		byDevice[disk.Device] = disk
		if s.State == Running && slices.Contains(devices, disk.Device) {
			flushed = append(flushed, disk.Device)
		}
	}
	flush := d.diskFlusher(flushes, func(device string) diskPath { return diskPath{s, byDevice[device]} })
	return d.quiesce(ctx, devices, flushed, force, flush)
}

// Delete removes a session without a look at its disks, and waits until it has gone.
func (d Driver) Delete(ctx context.Context, s Session) error {
	if d.exists(s) {
		err := d.Store(context.WithoutCancel(ctx), filepath.Join(d.remote(s).Path, "delete"), "1")
		if err != nil && d.exists(s) {
			return err
		}
	}
	_ = os.Remove(d.recordPath(s)) // if there is one
	_ = d.NoteDown(s, time.Time{}) // left behind, it would match no host
	return poll(ctx, "the kernel to remove "+s.Name, func() (bool, error) { return !d.exists(s), nil })
}
