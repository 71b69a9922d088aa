package kernel

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/login"
)

// savedLogin is the Login of a [resolve.DrainedPath].
type savedLogin struct {
	ibsrp.Saved
	// OwnLUNs says that the service's other paths had other LUNs. Otherwise the path comes back with theirs,
	// which may have changed meanwhile.
	OwnLUNs bool `json:"own_luns,omitempty"`
}

// Restore logs in on drained paths, with the IDs and the options that they had. all is the sessions that there are.
func (b *Backend) Restore(
	ctx context.Context, drained []resolve.DrainedPath, all []backend.Attachment,
) (restored []backend.Attachment, failures []error) {
	var paths []*Path
	for _, d := range drained {
		p, err := b.pathOf(d, all)
		if err != nil {
			failures = append(failures, fmt.Errorf("log in to %s from %s: %w", d.TargetPort, d.LocalPort, err))
			continue
		}
		paths = append(paths, p)
	}
	restored, err := login.Each(ctx, b.cfg.Retry, paths, func(ctx context.Context, p *Path) (backend.Attachment, error) {
		a, err := b.attachPath(ctx, p, backend.AttachOptions{ReadOnly: p.Requests[0].ReadOnly})
		a.Reused = false // a daemon may have been quicker, and its map is to be waited for all the same
		if len(a.Disks) > 0 && err != nil {
			b.log.Warn().Err(err).Str("path", a.Name).Msg("the path is back, but not with all its disks")
			return a, nil
		}
		return a, err
	})
	b.warnOfLostMaps(ctx, restored, all)
	return restored, slices.Concat(failures, errcode.Split(err), b.TuneAfter(ctx, restored))
}

// warnOfLostMaps says so if restored paths belong in a map, and nothing will put them there.
func (b *Backend) warnOfLostMaps(ctx context.Context, restored, others []backend.Attachment) {
	back := diskPaths(restored)
	belongs := slices.ContainsFunc(diskPaths(others), func(other diskPath) bool {
		_, mapped := multipath.MapOn(b.driver.Block(other.Device))
		return mapped && slices.ContainsFunc(back, other.sameDisk)
	})
	if belongs && !b.Multipathd().Running(ctx) {
		b.log.Warn().Msg("multipathd is not running, so the paths are not in their maps; `multipath` adds them")
	}
}

func (b *Backend) pathOf(d resolve.DrainedPath, all []backend.Attachment) (*Path, error) {
	var saved savedLogin
	if err := json.Unmarshal(d.Login, &saved); err != nil {
		return nil, fmt.Errorf("read what the drain has recorded: %w", err)
	}
	if others := siblings(d, all); len(others) > 0 && d.Ours && (d.LoggedOut || !saved.OwnLUNs) {
		now, _ := SessionOf(others[0]).Save()
		saved.LUNs = now.LUNs
		if d.LoggedOut { // the service has been logged in to anew
			saved.ReadOnly = now.ReadOnly
		}
	}
	r, err := saved.Request(d.IOCGUID, d.IDExt, d.TargetPort)
	if err != nil {
		return nil, err
	}
	adapters := b.ports.Adapters()
	i := slices.IndexFunc(adapters, func(a localport.Adapter) bool { return a.String() == d.LocalPort })
	if i < 0 {
		return nil, errcode.Wrap(errcode.NotFound, errors.New("this machine no longer has that port"),
			"Check the adapter and its driver; `rdma link` shows the ports.")
	}
	a := adapters[i]
	r.Port, r.Timeout = ibsrp.Port(a.ID()), b.cfg.Kernel.LoginTimeout
	r.Identity = login.Identity{GUID: a.GID.GUID(), NodeGUID: a.NodeGUID, Ext: d.Ext}
	return &Path{Requests: []ibsrp.Request{r}, LUNs: r.LUNs, ChoosesExt: !d.Ours && !r.Dest.IsValid()}, a.Check()
}

// checkDrained returns the skip of r's path, if that is drained.
func (b *Backend) checkDrained(r ibsrp.Request) error {
	if drain, drained := b.Drains.Covers(r.Port.String(), r.Address()); drained {
		return drain.Skip(r.Port.String(), r.Address())
	}
	return nil
}

// loginUnlessDrained is the driver's login, for a path that may have been drained since it was planned.
// A drain writes its table before its last look at the sessions, so one of the two sees the other.
func (b *Backend) loginUnlessDrained(ctx context.Context, r ibsrp.Request) (ibsrp.Session, bool, error) {
	if err := b.checkDrained(r); err != nil {
		return ibsrp.Session{}, false, err
	}
	s, reused, err := b.driver.Login(ctx, r)
	skip := b.checkDrained(r)
	if skip == nil || s.Name == "" || reused {
		return s, reused, err
	}
	ctx, cancel := backend.CleanupContext(ctx)
	defer cancel()
	if err := b.driver.Delete(ctx, s); err != nil {
		return ibsrp.Session{}, false, fmt.Errorf("its port has just been drained, but %s stays: %w", s.Name, err)
	}
	return ibsrp.Session{}, false, skip
}
