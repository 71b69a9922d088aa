//go:build lab

package bench_test

import (
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// BenchmarkPathIdleSession reports the initiator's processor time after its work has ended.
func BenchmarkPathIdleSession(b *testing.B) {
	small.together(b, logIn(b, 1))
	used := func() time.Duration {
		var usage unix.Rusage
		check.NoError(b, unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	const idle = 10 * time.Second
	began := used()
	time.Sleep(idle)
	table.Idle(b, "An idle session, with its probes, takes", used()-began, idle)
}

// BenchmarkPathMemory varies time, depth and sessions, one at a time.
func BenchmarkPathMemory(b *testing.B) {
	b.Run("bench", func(b *testing.B) {
		program, disk := prepare(b)
		serve(b, program, "target", "--listen", "127.0.0.1", disk)
		peak := func(w work, d time.Duration) int64 {
			_, kibibytes := outputAndPeak(b, program, w.args("127.0.0.1", d)...)
			return kibibytes >> 10
		}
		table.Note(b, "With 4 KiB reads at depth 32, `bench` peaks at %d MiB in 2 s and at %d MiB in 20 s.",
			peak(small, 2*time.Second), peak(small, 20*time.Second))
		table.Note(b, "With 1 MiB reads, it peaks at %d, %d and %d MiB at depths 1, 8 and 64.",
			peak(work{1 << 20, 1, false}, turn), peak(large, turn), peak(work{1 << 20, 64, false}, turn))
	})
	b.Run("sessions", func(b *testing.B) {
		before := live()
		disks := logIn(b, 64)
		var held [2]uint64
		for i := range held {
			small.together(b, disks)
			held[i] = (live() - before) >> 10
		}
		table.Note(b, "64 sessions and their socket hold %d KiB after one run at depth 32, and %d KiB after another.",
			held[0], held[1])
	})
}

// live returns the bytes of heap and stack in use. It takes two collections to empty a sync.Pool.
func live() uint64 {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc + stats.StackInuse
}
