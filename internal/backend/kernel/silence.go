package kernel

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// Our choices: how long one disk may take to answer on an idle session, and behind the I/O of other disks.
const (
	idleAnswerTime = examineTime + stallTime
	busyAnswerTime = 30 * time.Second
)

// withSilence judges a session whose examination has run out of time. That alone is no fault: another process may be
// examining it, or the commands may be queued behind I/O. So it watches the one question that is open.
func (b *Backend) withSilence(ctx context.Context, a backend.Attachment, disks []ibsrp.Disk) backend.Attachment {
	s := SessionOf(a)
	q, open := b.driver.OpenQuestion(s)
	i := slices.IndexFunc(disks, func(d ibsrp.Disk) bool { return d.Number == q.LUN })
	if !open || i < 0 {
		return a
	}
	asked := disks[i : i+1]
	_, ownBefore := b.countIO(s, asked)
	_, allBefore := b.countIO(s, disks)
	for began := time.Now(); time.Since(began) < max(stallTime, idleAnswerTime-began.Sub(q.Time())); {
		ctxtime.Sleep(ctx, stallTime/30)
		now, open := b.driver.OpenQuestion(s)
		_, own := b.countIO(s, asked)
		if !open || now != q || own != ownBefore || ctx.Err() != nil {
			return a
		}
	}

	age := time.Since(q.Time()).Round(time.Second)
	_, all := b.countIO(s, disks)
	if all == allBefore {
		a.Trouble = fmt.Sprintf("the target has not answered for LUN %d in %v", q.LUN, age)
		return a
	}
	for i, disk := range a.Disks {
		if disk.Number == q.LUN && disk.Fault == "" && age >= busyAnswerTime {
			a.Disks[i].Fault = backend.FaultRefusing
			a.Disks[i].Problem = fmt.Sprintf("the target has not answered for it in %v", age)
		}
	}
	return a
}
