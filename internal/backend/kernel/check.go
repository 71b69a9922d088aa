package kernel

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// Our choices.
const (
	// The target gets examineTime to answer for a session, and diskTime more for each of its disks.
	examineTime = 5 * time.Second
	diskTime    = 50 * time.Millisecond
	// A session is watched for stallTime if it has been disturbed within troubleTime.
	stallTime   = 3 * time.Second
	troubleTime = 15 * time.Minute
)

var errNoAnswer = errors.New("the target has not answered for its disks in time")

// Check is [Backend.CheckPaths], and then asks the target about the disks of each path that has passed.
func (b *Backend) Check(ctx context.Context, attachments []backend.Attachment) []backend.Attachment {
	history := sync.OnceValue(b.driver.History)
	attachments = b.CheckPaths(ctx, attachments)
	return fanout.Map(resolve.ParallelHosts, attachments, func(a backend.Attachment) backend.Attachment {
		if a.Frontend != backend.Kernel || a.State != backend.Running || a.Unchecked != "" {
			return a
		}
		s := SessionOf(a)
		disks, _ := b.driver.Disks(s)
		survey, err := b.examine(ctx, s, disks)
		switch {
		case errors.Is(err, fs.ErrPermission):
			a.Unchecked = "only root can ask the target about its LUNs"
		case err != nil:
			a.Unchecked = err.Error()
		}
		disturbed := time.Since(history().Sessions[s.Name].Disturbed) < troubleTime
		if (disturbed || errors.Is(err, errNoAnswer)) && b.stalls(ctx, s, disks) {
			a.Trouble = "logins work, but its commands do not complete; large packets may be getting lost, " +
				"so check the MTU of every port between this host and the target"
			if b.ports.Adapter(localport.ID(s.Port)).IsIWARP() { // TCP is slow to notice any loss
				a.Trouble = "its commands do not complete; check that the target is up, and that no firewall or smaller " +
					"MTU on the way stops the TCP connection"
			}
		}
		a = b.withFindings(a, disks, survey)
		if errors.Is(err, errNoAnswer) && a.Trouble == "" {
			return b.withSilence(ctx, a, disks)
		}
		return a
	})
}

func (b *Backend) examine(ctx context.Context, s ibsrp.Session, disks []ibsrp.Disk) (ibsrp.Survey, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, examineTime+time.Duration(len(disks))*diskTime, errNoAnswer)
	defer cancel()
	return b.driver.Examine(ctx, s, disks)
}

// withFindings replaces what sysfs says of a's disks with what the target has.
func (b *Backend) withFindings(a backend.Attachment, disks []ibsrp.Disk, survey ibsrp.Survey) backend.Attachment {
	a.Disks = slices.Clone(a.Disks)
	for _, d := range disks {
		found := findingOf(survey, d.Number)
		i := slices.IndexFunc(a.Disks, func(disk backend.Disk) bool { return disk.Device == d.Device })
		if found == nil || i < 0 {
			continue
		}
		disk := &a.Disks[i]
		disk.Fault, disk.Problem = b.faultOf(SessionOf(a), d, found)
		if found.Access != "" {
			disk.Access, disk.Standby = accessStates[found.Access], ibsrp.IsStandby(found.Access)
		}
	}
	return a
}

func (b *Backend) countIO(s ibsrp.Session, disks []ibsrp.Disk) (inFlight, completed uint64) {
	for _, d := range disks {
		c := b.driver.Counters(s, d)
		inFlight += c.InFlight
		completed += c.Reads + c.Writes
	}
	return inFlight, completed
}

// stalls reports whether a session has requests in flight for all of stallTime, and completes none.
func (b *Backend) stalls(ctx context.Context, s ibsrp.Session, disks []ibsrp.Disk) bool {
	_, before := b.countIO(s, disks)
	for began := time.Now(); ctx.Err() == nil; ctxtime.Sleep(ctx, stallTime/30) {
		if inFlight, completed := b.countIO(s, disks); inFlight == 0 || completed != before {
			return false
		}
		if time.Since(began) >= stallTime {
			return true
		}
	}
	return false
}
