// Package convert translates between the types that srpinit works with and those of package api.
// Each Encode function gives the api type, and its Decode function is the inverse.
package convert

import (
	"errors"
	"os"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/doctor/probe"
	"github.com/srpinit/srpinit/internal/resolve"
)

// Each converts every element of a slice. A nil slice stays nil.
func Each[From, To any](values []From, convert func(From) To) []To {
	if values == nil {
		return nil
	}
	converted := make([]To, len(values))
	for i, value := range values {
		converted[i] = convert(value)
	}
	return converted
}

// Network returns this process's network namespace as [api.Request] names it.
func Network() string {
	name, _ := os.Readlink("/proc/self/ns/net") // without /proc, all are alike
	return name
}

// EncodeOptions converts a login's options. It leaves out what a watch has found, which only the kernel backend uses,
// and what the daemon's own backend sets.
func EncodeOptions(o resolve.Options) api.Options {
	return api.Options{
		LUNs: o.LUNs, IDExt: o.IDExt, Class: o.Class, PKey: o.PKey, Single: o.Single, RequireAll: o.RequireAll,
		Rules: o.Rules, Suppressed: string(o.Suppressed), Fabric: o.Fabric, Except: o.Except,
		IgnoreDrains: o.IgnoreDrains, PreferUDP: o.PreferUDP,
	}
}

// DecodeOptions is the inverse of [EncodeOptions].
func DecodeOptions(o api.Options) resolve.Options {
	return resolve.Options{
		LUNs: o.LUNs, IDExt: o.IDExt, Class: o.Class, PKey: o.PKey, Single: o.Single, RequireAll: o.RequireAll,
		Rules: o.Rules, Suppressed: resolve.Suppressed(o.Suppressed), Fabric: o.Fabric, Except: o.Except,
		IgnoreDrains: o.IgnoreDrains, PreferUDP: o.PreferUDP,
	}
}

// EncodeAttachOptions converts the choice of a frontend.
func EncodeAttachOptions(o backend.AttachOptions) api.AttachOptions {
	return api.AttachOptions{
		Frontend: string(o.Frontend), Socket: o.Socket, ReadOnly: o.ReadOnly, Exclusive: o.Exclusive, Join: o.Join,
	}
}

// DecodeAttachOptions is the inverse of [EncodeAttachOptions].
func DecodeAttachOptions(o api.AttachOptions) backend.AttachOptions {
	return backend.AttachOptions{
		Frontend: backend.Frontend(o.Frontend), Socket: o.Socket, ReadOnly: o.ReadOnly, Exclusive: o.Exclusive, Join: o.Join,
	}
}

// EncodePath converts a path.
func EncodePath(p backend.Path) api.Path { return api.Path(p) }

// DecodePath is the inverse of [EncodePath].
func DecodePath(p api.Path) backend.Path { return backend.Path(p) }

// EncodeNexus converts a session's paths and wanted LUNs.
func EncodeNexus(n *backend.Nexus) *api.Nexus {
	if n == nil {
		return nil
	}
	encoded := &api.Nexus{
		Name: n.Name, First: n.First, LUNs: n.LUNs, JoinedNames: n.JoinedNames,
		Aliases:  Each(n.Aliases, func(a backend.Alias) api.Alias { return api.Alias(a) }),
		Awaited:  Each(n.Awaited, func(a backend.Awaited) api.Awaited { return api.Awaited(a) }),
		Followed: Each(n.Followed, func(a backend.Awaited) api.Awaited { return api.Awaited(a) }),
	}
	for i, p := range n.Paths {
		if p.Key() != n.Key() {
			encoded.Joined = append(encoded.Joined, EncodePath(p))
			continue
		}
		if i == n.Active {
			encoded.Active = len(encoded.Paths)
		}
		encoded.Paths = append(encoded.Paths, EncodePath(p))
	}
	return encoded
}

// DecodeNexus is the inverse of [EncodeNexus], but the joined paths come last, and none of them is active.
func DecodeNexus(n *api.Nexus) *backend.Nexus {
	if n == nil {
		return nil
	}
	return &backend.Nexus{
		Name: n.Name, First: n.First, Active: n.Active, LUNs: n.LUNs, JoinedNames: n.JoinedNames,
		Paths:    Each(slices.Concat(n.Paths, n.Joined), DecodePath),
		Aliases:  Each(n.Aliases, func(a api.Alias) backend.Alias { return backend.Alias(a) }),
		Awaited:  Each(n.Awaited, func(a api.Awaited) backend.Awaited { return backend.Awaited(a) }),
		Followed: Each(n.Followed, func(a api.Awaited) backend.Awaited { return backend.Awaited(a) }),
	}
}

// EncodeAttachment converts the description of a session.
func EncodeAttachment(a backend.Attachment) api.Attachment {
	return api.Attachment{
		Frontend: string(a.Frontend), Socket: a.Socket, Name: a.Name, Port: a.Port, Address: a.Address,
		Paths:   Each(a.Paths, EncodePath),
		IOCGUID: a.IOCGUID, IDExt: a.IDExt, Initiator: a.Initiator, Target: a.Target,
		State: a.State, Reason: a.Reason, QueueDepth: a.QueueDepth,
		Reconnects: a.Reconnects, Retries: a.Retries, Counters: a.Counters,
		Disks:     Each(a.Disks, encodeDisk),
		DownSince: a.DownSince, Trouble: a.Trouble, Retired: a.Retired, Removed: a.Removed, Awaited: a.Awaited,
		PathStates: Each(a.PathStates, func(p backend.PathState) api.PathState { return api.PathState(p) }),
		Timers:     Each(a.Timers, func(t backend.Timer) api.Timer { return api.Timer(t) }),
		Ours:       a.Ours, Reused: a.Reused, Channels: a.Channels, Unchecked: a.Unchecked,
	}
}

// DecodeAttachment is the inverse of [EncodeAttachment].
func DecodeAttachment(a api.Attachment) backend.Attachment {
	return backend.Attachment{
		Frontend: backend.Frontend(a.Frontend), Socket: a.Socket, Name: a.Name, Port: a.Port, Address: a.Address,
		Paths:   Each(a.Paths, DecodePath),
		IOCGUID: a.IOCGUID, IDExt: a.IDExt, Initiator: a.Initiator, Target: a.Target,
		State: a.State, Reason: a.Reason, QueueDepth: a.QueueDepth,
		Reconnects: a.Reconnects, Retries: a.Retries, Counters: a.Counters,
		Disks:     Each(a.Disks, decodeDisk),
		DownSince: a.DownSince, Trouble: a.Trouble, Retired: a.Retired, Removed: a.Removed, Awaited: a.Awaited,
		PathStates: Each(a.PathStates, func(p api.PathState) backend.PathState { return backend.PathState(p) }),
		Timers:     Each(a.Timers, func(t api.Timer) backend.Timer { return backend.Timer(t) }),
		Ours:       a.Ours, Reused: a.Reused, Channels: a.Channels, Unchecked: a.Unchecked,
	}
}

func encodeDisk(d backend.Disk) api.Disk {
	return api.Disk{
		Info: d.Info, Device: d.Device, Link: d.Link, Export: d.Export, Problem: d.Problem, Standby: d.Standby,
		Fault: string(d.Fault), Access: string(d.Access), OtherWWID: d.OtherWWID, Layout: api.Layout(d.Layout),
		IO: Each(d.IO, func(io backend.IO) api.IO { return api.IO(io) }),
		Paths: Each(d.Paths, func(p backend.DiskPath) api.DiskPath {
			return api.DiskPath{Access: string(p.Access), Fault: string(p.Fault), Problem: p.Problem}
		}),
	}
}

func decodeDisk(d api.Disk) backend.Disk {
	return backend.Disk{
		Info: d.Info, Device: d.Device, Link: d.Link, Export: d.Export, Problem: d.Problem, Standby: d.Standby,
		Fault: backend.Fault(d.Fault), Access: backend.Access(d.Access),
		OtherWWID: d.OtherWWID, Layout: backend.Layout(d.Layout),
		IO: Each(d.IO, func(io api.IO) backend.IO { return backend.IO(io) }),
		Paths: Each(d.Paths, func(p api.DiskPath) backend.DiskPath {
			return backend.DiskPath{Access: backend.Access(p.Access), Fault: backend.Fault(p.Fault), Problem: p.Problem}
		}),
	}
}

// EncodeUnit converts what discovery has found at a host, through a port of srpinit's own.
func EncodeUnit(u resolve.Unit) api.Unit {
	return api.Unit{Controllers: u.Controllers, Peer: u.Peer, Failures: EncodeFailures(u.Err)}
}

// DecodeUnit is the inverse of [EncodeUnit].
func DecodeUnit(u api.Unit) resolve.Unit {
	return resolve.Unit{Controllers: u.Controllers, Peer: u.Peer, Err: errors.Join(DecodeFailures(u.Failures)...)}
}

// EncodeProbe converts what a trial login has found.
func EncodeProbe(p probe.Result) api.Probe {
	return api.Probe{
		QueueDepth: p.QueueDepth, FullSize: p.FullSize, Windows: p.Windows, Disks: p.Disks, Others: p.Others,
		Failed: p.Failed, Failures: EncodeFailures(p.Err),
	}
}

// DecodeProbe is the inverse of [EncodeProbe].
func DecodeProbe(p api.Probe) probe.Result {
	return probe.Result{
		QueueDepth: p.QueueDepth, FullSize: p.FullSize, Windows: p.Windows, Disks: p.Disks, Others: p.Others,
		Failed: p.Failed, Err: errors.Join(DecodeFailures(p.Failures)...),
	}
}
