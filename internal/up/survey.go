package up

import (
	"cmp"
	"context"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/volume"
)

// survey is the machine at one moment.
type survey struct {
	*Reconciler
	host *attach.Host
	// sessions is those that --via allows, and all has the others too.
	sessions, all []backend.Attachment
	// partial says why some sessions may be missing.
	partial error
	table   volume.Table
	record  *record
	// dry makes no change. unmounted is the devices that it has unmounted, or would have.
	dry       bool
	unmounted []string
	// keepsOpened leaves a session with a disk that a process has open, as nobody has asked for its logout by name.
	keepsOpened bool
	// unmapped is the sessions that it has taken out of their maps, or would have.
	unmapped []backend.Attachment
	// checked says that it has run fsck.
	checked bool
}

func (rc *Reconciler) look(ctx context.Context, use func(*survey) error) error {
	return rc.withHost(func(host *attach.Host) (err error) {
		s := &survey{Reconciler: rc, host: host}
		s.readSessions(ctx)
		s.table, err = volume.ReadTable()
		if err != nil {
			return err
		}
		s.record, err = rc.readRecord()
		if err != nil {
			return err
		}
		return use(s)
	})
}

func (s *survey) readSessions(ctx context.Context) {
	s.sessions, s.partial = s.host.Sessions(ctx)
	s.all = slices.Clone(s.sessions)
	if s.Config.Via != "" {
		var err error
		s.all, err = s.host.AttachedAnywhere(ctx)
		s.partial = cmp.Or(s.partial, err)
	}
}

// unanswered returns the reason why sessions are missing if that is a timeout, as with a frozen daemon.
func (s *survey) unanswered() error {
	if errcode.Of(s.partial) == errcode.TimedOut {
		return s.partial
	}
	return nil
}

func (s *survey) has(key string) bool { return hasKey(s.sessions, key) }

func hasKey(sessions []backend.Attachment, key string) bool {
	return slices.ContainsFunc(sessions, func(a backend.Attachment) bool { return a.Key() == key })
}

// sessionsOf returns those that e's addresses lead to, or did when they were attached.
func (s *survey) sessionsOf(ctx context.Context, e config.Entry) []backend.Attachment {
	found, _ := s.host.FindEntry(ctx, s.sessions, e)
	return slices.DeleteFunc(slices.Clone(s.sessions), func(a backend.Attachment) bool {
		otherService := !a.HasIDExt(e.IDExt)
		recorded := slices.ContainsFunc(s.record.Sessions[a.Key()].Addresses, func(address string) bool {
			return slices.Contains(e.Addresses, address)
		})
		return !hasSession(found, a.Name) && (otherService || !recorded)
	})
}

// find looks among the disks that --via allows. named has the sessions of each target.
func (s *survey) find(ctx context.Context, m *mount, named map[string][]backend.Attachment) (volume.Volume, error) {
	ctx, cancel := errcode.WithTimeout(ctx, s.Config.Timeout)
	defer cancel()
	return m.search.Find(ctx, m.entry, s.disks(s.sessions, named))
}

// disks returns all that have devices.
func (s *survey) disks(of []backend.Attachment, named map[string][]backend.Attachment) (disks []volume.Disk) {
	targets := make(map[string][]string)
	for name, sessions := range named {
		for _, a := range sessions {
			targets[a.Name+a.Key()] = append(targets[a.Name+a.Key()], name)
		}
	}
	for _, a := range of {
		names := targets[a.Name+a.Key()]
		foreign := len(names) == 0 && !kernel.AllowedBy(a, s.Desired.Rules)
		for _, d := range backend.Volumes(s.host.Driver.Root, a) {
			d.Targets, d.Foreign = names, foreign
			disks = append(disks, d)
		}
	}
	for i, d := range disks {
		for _, device := range s.table {
			disks[i].Mounted = disks[i].Mounted || device[0] == '/' && d.Underlies(s.block(device))
		}
	}
	return disks
}

func (s *survey) block(device string) blockdev.Device {
	return blockdev.Device{Root: s.Root, Path: device}
}

// beneath returns the sessions that a mounted device rests on.
func (s *survey) beneath(device string) []backend.Attachment {
	return slices.DeleteFunc(slices.Clone(s.all), func(a backend.Attachment) bool {
		return !slices.ContainsFunc(a.Disks, func(d backend.Disk) bool {
			return d.Device != "" && s.block(d.Device).Underlies(s.block(device))
		})
	})
}

func devicesOf(sessions []backend.Attachment) (devices []string) {
	for _, a := range sessions {
		if a.Socket != "" {
			devices = append(devices, a.Socket)
		}
		for _, d := range a.Disks {
			if d.Device != "" {
				devices = append(devices, d.Device)
			}
		}
	}
	return slices.Compact(devices)
}
