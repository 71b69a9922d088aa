package bench

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// uneven takes 1 ms for an operation, and 51 ms for every fiftieth.
type uneven struct {
	Disk
	count atomic.Int64
}

func (u *uneven) Start(*aio.Request) bool { return false }

func (u *uneven) ReadAt(b []byte, _ int64) (int, error) {
	time.Sleep(time.Millisecond)
	n := u.count.Add(1)
	if n%50 == 0 {
		time.Sleep(50 * time.Millisecond)
	}
	return len(b), nil
}

func TestProgressAndPercentiles(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var rates []float64
		work := Work{
			Size: 512, BlockSize: 512, Depth: 1, Duration: 3490 * time.Millisecond,
			Progress: func(_ time.Duration, iops float64) { rates = append(rates, iops) },
		}
		r, err := work.run(t.Context(), new(uneven), work.Memory(), false) // a starter would sleep in real time
		check.NoError(t, err)
		check.Equal(t, r.IOPS(), 500)
		check.Equal(t, len(rates), 3)
		for _, rate := range rates { // an operation ends with each second
			check.That(t, rate >= 499 && rate <= 501, "got %v", rates)
		}
		for percent, want := range map[float64]int64{50: 1, 97: 1, 99: 51, 100: 51} {
			check.Equal(t, r.Latency(percent).Milliseconds(), want)
		}
	})
}

// queues notes the queue of each request.
type queues struct {
	uneven
	used [4]atomic.Bool
}

func (q *queues) Start(r *aio.Request) bool {
	q.used[r.Queue%len(q.used)].Store(true)
	return false
}

func TestTheWorkUsesAllChannels(t *testing.T) {
	var disk queues
	work := Work{Size: 512, BlockSize: 512, Depth: len(disk.used)}
	_, err := Run(t.Context(), &disk, work, work.Memory())
	check.NoError(t, err)
	for i := range disk.used {
		check.That(t, disk.used[i].Load(), "queue %d had no request", i)
	}
}

// limited completes a number of requests at once, and fails all later ones.
type limited struct {
	Disk
	left, withoutDriver atomic.Int64
}

var errWornOut = errors.New("worn out")

func (d *limited) Start(r *aio.Request) bool {
	if r.Driver == nil {
		d.withoutDriver.Add(1)
	}
	if d.left.Add(-1) >= 0 {
		r.Done(nil)
	} else {
		r.Done(func() error { return errWornOut })
	}
	return true
}

func TestOneThreadStartsEveryOperationWithItsDriver(t *testing.T) {
	const successes = 1000
	var disk limited
	disk.left.Store(successes)
	work := Work{Size: 512, BlockSize: 512, Depth: 4, Duration: time.Hour}
	r, err := work.run(t.Context(), &disk, work.Memory(), true)
	check.That(t, errors.Is(err, errWornOut), "got %v", err)
	check.Equal(t, r.Operations, successes+int64(work.Depth))
	check.Equal(t, disk.withoutDriver.Load(), 0)
}
