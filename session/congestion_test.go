package session_test

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// slowPort has hosts move 1 MiB at a time through one port with a queue of 64 KiB. All time is simulated.
type slowPort struct {
	simnet.Port
	write  bool
	luns   []*session.LUN
	stored []byte
}

// throughSlowPort runs test for reads and for writes.
func throughSlowPort(t *testing.T, megabits, hosts int, test func(*testing.T, *slowPort)) {
	t.Helper()
	for _, write := range []bool{false, true} {
		t.Run(fmt.Sprintf("%d Mbit, write %v", megabits, write), func(t *testing.T) {
			testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
				disk, stored := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512})
				b.Serve(target.Config{}, disk)
				p := &slowPort{Port: simnet.Port{Rate: megabits * 1e6 / 8, Queue: 64 << 10}, write: write, stored: stored()}
				b.SetFault(p.Fault(func(_, to netip.Addr) bool { return write == (to == testbed.TargetIP) }))
				for i := range hosts {
					p.luns = append(p.luns, openFrom(t, b, i))
				}
				test(t, p)
				check.That(t, bytes.Equal(stored(), p.stored), "the disk has changed")
			})
		})
	}
}

func openFrom(t *testing.T, b *testbed.Bed, host int) *session.LUN {
	t.Helper()
	from := b.Endpoint(netip.AddrFrom4([4]byte{192, 0, 2, byte(100 + host)}), roce.Config{})
	id := login.Identity{GUID: mad.GUID(1 + host)}
	conn, err := login.Dial(t.Context(), from.CM(), id, testbed.Entry, login.Config{})
	check.NoError(t, err)
	s := session.New(conn, session.Config{})
	t.Cleanup(func() { _ = s.Close() })
	luns, err := s.LUNs(t.Context())
	check.NoError(t, err)
	return luns[0]
}

// load keeps two transfers of each host outstanding for a period. A write stores what the disk has already.
// It returns each host's share of the port, and that of all.
func (p *slowPort) load(t *testing.T, period time.Duration) (each []float64, all float64) {
	t.Helper()
	const size, depth = 1 << 20, 2
	var mu sync.Mutex
	var running sync.WaitGroup
	moved, took := make([]int64, len(p.luns)), make([]time.Duration, len(p.luns))
	began := time.Now()
	for i := range depth * len(p.luns) {
		host, offset := i/depth, i%depth*size
		want := p.stored[offset : offset+size]
		data, transfer := bytes.Clone(want), p.luns[host].ReadAt
		if p.write {
			transfer = p.luns[host].WriteAt
		}
		running.Go(func() {
			for time.Since(began) < period {
				if _, err := transfer(data, int64(offset)); err != nil || !bytes.Equal(data, want) {
					t.Errorf("host %d: an error (%v), or wrong data", host, err)
					return
				}
				mu.Lock()
				moved[host], took[host] = moved[host]+size, time.Since(began)
				mu.Unlock()
			}
		})
	}
	running.Wait()
	for host := range p.luns {
		each = append(each, p.Share(moved[host], took[host]))
		all += p.Share(moved[host], time.Since(began))
	}
	t.Logf("shares %.2f, in all %.2f, dropped %.3f", each, all, p.Dropped())
	return each, all
}

func TestOneHostFillsASlowPort(t *testing.T) {
	for _, megabits := range []int{10, 40, 400} {
		throughSlowPort(t, megabits, 1, func(t *testing.T, p *slowPort) {
			_, share := p.load(t, 100*time.Second/time.Duration(megabits))
			check.That(t, share >= 0.8 && p.Dropped() < 0.05, "it got %.2f, with %.3f dropped", share, p.Dropped())
		})
	}
}

func TestEightHostsShareASlowPort(t *testing.T) {
	const hosts = 8
	throughSlowPort(t, 40, hosts, func(t *testing.T, p *slowPort) {
		each, all := p.load(t, 6*time.Second)
		check.That(t, all >= 0.8 && slices.Min(each) >= all/hosts/2, "they got %.2f, and in all %.2f", each, all)
	})
}

// The shares vary from run to run, so this only asks that neither starves. The lab's benchmark measures them.
func TestASlowPortIsSharedWithTCP(t *testing.T) {
	throughSlowPort(t, 40, 1, func(t *testing.T, p *slowPort) {
		const period, segment = 10 * time.Second, 1448
		tcp := make(chan float64)
		go func() { tcp <- p.Share(p.Reno(segment, period), period) }()
		_, ours := p.load(t, period)
		theirs := <-tcp
		check.That(t, min(ours, theirs) >= 0.125, "we got %.2f, and TCP %.2f", ours, theirs)
	})
}

func TestANewConnectionAsksForLittle(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		check.NoError(t, r.read(1<<20))
		check.That(t, r.received()[0].Buffers[0].Len <= 32<<10, "the first read was large")
		r.openWindow(t)
		check.NoError(t, r.read(1<<20))
		check.Equal(t, len(r.received()), 1)
	})
}

func TestStalledReadsDoNotKeepTheWindow(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		const size, fit, stuck = 16 << 10, 4, 48
		r.setFault(hold)
		results := make(chan error, stuck)
		for range stuck {
			go func() { results <- r.read(size) }()
		}
		stalled := r.received()
		check.Equal(t, len(stalled), fit)
		began := time.Now()
		r.setFault(func(c *command) bool { return c.CDB.Opcode() == scsi.OpRead10 && c.Buffers[0].Len == size })
		check.NoError(t, r.write(size))
		check.That(t, time.Since(began) < 10*time.Millisecond, "a write has waited for the read window")
		check.NoError(t, r.read(512))
		check.That(t, time.Since(began) < 300*time.Millisecond, "a later read has waited for %v", time.Since(began))
		stalled = append(stalled, r.received()...)
		for _, c := range stalled {
			if !c.Out && c.Buffers[0].Len == size {
				c.execute()
			}
		}
		for range stuck {
			check.NoError(t, <-results)
		}
	})
}
