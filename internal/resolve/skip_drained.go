package resolve

import (
	"errors"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/ioc"
)

// skipsDrained reports whether a path is drained. If so, it notes the skip, once for each pair of ports.
func (p *planner) skipsDrained(localPort, targetPort string) bool {
	drain, drained := p.drains.Covers(localPort, targetPort)
	if !drained {
		return false
	}
	skip := drain.Skip(localPort, targetPort)
	if !slices.ContainsFunc(p.result.Skipped, func(noted error) bool { return noted.Error() == skip.Error() }) {
		p.result.Skipped = append(p.result.Skipped, skip)
	}
	return true
}

// skipUnseen notes the drained paths that t names, as a port under maintenance may be missing from a scan.
func (p *planner) skipUnseen(t config.Target) {
	paths := filter(p.drains.Paths(), func(path DrainedPath) bool {
		return p.options.IDExt == nil || *p.options.IDExt == path.IDExt
	})
	if p.options.Fabric {
		paths = filter(paths, func(path DrainedPath) bool { return !slices.Contains(p.options.Except, path.IOCGUID) })
	} else {
		paths, _ = SelectNamed(paths, DrainedPath.names, t) // a name that is ambiguous has none
	}
	for _, a := range p.ports.Allowed() {
		for _, path := range paths {
			if !a.RoCE && path.LocalPort == a.String() {
				p.skipsDrained(path.LocalPort, path.TargetPort)
			}
		}
	}
}

func (path DrainedPath) names() Names {
	gid, _ := hexid.GID(path.TargetPort) // zero over RDMA CM, as in a session
	return Names{path.IOCGUID, path.IDExt, gid}
}

// hidesOnlyDrained reports whether a scan's failure is that of a drained port.
func (p *planner) hidesOnlyDrained(failure error) bool {
	scan, ok := errors.AsType[*ioc.ScanError](failure)
	if !ok {
		return false
	}
	_, drained := p.drains.Covers(scan.Port, scan.Addr.GID.String())
	return drained
}
