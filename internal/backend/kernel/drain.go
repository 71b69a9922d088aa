package kernel

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// Quiesce readies sessions for [Backend.Drain]. It claims and flushes their disks that are in no map, until release.
func (b *Backend) Quiesce(ctx context.Context, leaving []backend.Attachment, force bool) (release func(), err error) {
	var releases []func()
	release = func() {
		for _, one := range releases {
			one()
		}
	}
	for _, a := range leaving {
		var devices []string
		for _, d := range a.Disks {
			_, mapped := multipath.MapOn(b.driver.Block(d.Device))
			if !mapped && d.Fault != backend.FaultGone {
				devices = append(devices, d.Device)
			}
		}
		s := SessionOf(a)
		s.State = a.State // a check may know more than the kernel
		one, err := b.driver.QuiesceDisks(ctx, s, devices, force, &b.flushes)
		if err != nil {
			release()
			return nil, err
		}
		releases = append(releases, one)
	}
	return release, nil
}

// Drain takes the sessions' disks out of their maps, removes the sessions, and retunes those that stay.
func (b *Backend) Drain(ctx context.Context, leaving []backend.Attachment) (gone []backend.Attachment, _ []error) {
	// A map's reload waits for the I/O on all its paths. On a dead one, only the session's removal ends that.
	var dead, live []backend.Attachment
	var deadPaths, livePaths []multipath.Member
	for _, a := range leaving {
		if a.State == backend.Running {
			live, livePaths = append(live, a), append(livePaths, b.members(a)...)
		} else {
			dead, deadPaths = append(dead, a), append(deadPaths, b.members(a)...)
		}
	}
	remove := func(a backend.Attachment) (backend.Attachment, error) {
		if err := b.driver.Delete(ctx, SessionOf(a)); err != nil {
			return a, fmt.Errorf("log out of %s: %w", a.Name, errcode.NeedsRoot(err))
		}
		return a, nil
	}
	gone, deadErr := fanout.Collect(resolve.ParallelHosts, dead, remove)
	for _, p := range slices.Concat(deadPaths, livePaths) {
		if err := b.Multipathd().Evict(ctx, p); err != nil {
			b.log.Warn().Err(err).Msg("removing the path all the same; the map then repeats its I/O on another")
		}
	}
	more, liveErr := fanout.Collect(resolve.ParallelHosts, live, remove)
	gone = append(gone, more...)
	return gone, slices.Concat(errcode.Split(deadErr), errcode.Split(liveErr), b.TuneAfter(ctx, leaving))
}

// LeaveMaps takes the sessions' disks out of their maps.
func (b *Backend) LeaveMaps(ctx context.Context, sessions []backend.Attachment) (err error) {
	for _, a := range sessions {
		for _, p := range b.members(a) {
			err = errors.Join(err, b.Multipathd().Evict(ctx, p))
		}
	}
	return err
}

func (b *Backend) members(a backend.Attachment) (members []multipath.Member) {
	for _, d := range a.Disks {
		if p, mapped := multipath.MemberOf(b.driver.Block(d.Device)); mapped {
			members = append(members, p)
		}
	}
	return members
}

// Remember returns what the table of drains keeps of a session. all is the sessions that there are.
func Remember(a backend.Attachment, all []backend.Attachment) resolve.DrainedPath {
	s := SessionOf(a)
	path := resolve.DrainedPath{
		Key: a.Key(), LocalPort: a.Port, TargetPort: a.Address, IOCGUID: a.IOCGUID, IDExt: a.IDExt, Ours: a.Ours,
	}
	if a.Ours {
		path.Ext = s.Ext()
	}
	for _, d := range a.Disks {
		path.WWIDs = append(path.WWIDs, d.WWID)
	}
	saved, known := s.Save()
	if !known {
		return path
	}
	differs := slices.ContainsFunc(siblings(path, all), func(other backend.Attachment) bool {
		theirs, _ := SessionOf(other).Save()
		return !slices.Equal(theirs.LUNs, saved.LUNs)
	})
	path.Login, _ = json.Marshal(savedLogin{Saved: saved, OwnLUNs: differs}) // it has only numbers and addresses
	return path
}

// siblings returns our sessions in the kernel that lead to the service of a drained path.
func siblings(path resolve.DrainedPath, all []backend.Attachment) []backend.Attachment {
	return slices.DeleteFunc(slices.Clone(all), func(a backend.Attachment) bool {
		return a.Frontend != backend.Kernel || !a.Ours || a.IOCGUID != path.IOCGUID || a.IDExt != path.IDExt
	})
}
