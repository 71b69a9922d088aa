//go:build lab

package lab

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// BenchmarkRecovery reports the longest time from the end of a fault to the next write that completes. The
// initiator runs outside the guests, so that one clock sees both. It then reports memory over 200 reconnects.
func BenchmarkRecovery(b *testing.B) {
	dir := "run_dir=" + filepath.Join(shared, "run")
	run(b, program, "login", openTarget, "--socket", "bench.sock", "--set", dir)
	defer run(b, program, "logout", "--all", "--force", "--set", dir)
	writeShared(b, "image", random(1<<20))
	write := func() { run(b, "nbdcopy", "--flush", "image", "nbd+unix:///0?socket=bench.sock") }
	resident := func(field string) float64 {
		pid := sysfs.At(shared).Text("run/daemon.lock")
		status := sysfs.At("/proc", pid).Text("status")
		kibibytes, err := strconv.Atoi(regexp.MustCompile(field + `:\s+(\d+)`).FindStringSubmatch(status)[1])
		check.NoError(b, err)
		return float64(kibibytes) / 1024
	}

	for _, fault := range []struct {
		name        string
		begin, mend func()
	}{
		{"partition", func() { filter(b, dropAll) }, func() { heal(b) }},
		{"partition-with-ARP", func() { filter(b, dropAll, "ether type arp drop") }, func() { heal(b) }},
		{"port-disabled", func() { setPort(b, 0) }, func() { setPort(b, 1) }},
	} {
		var worst time.Duration
		for _, length := range []time.Duration{
			500 * time.Millisecond, 1600 * time.Millisecond, 3 * time.Second, 20 * time.Second, 65 * time.Second,
		} {
			fault.begin()
			var done errgroup.Group
			var finished time.Time
			done.Go(func() error {
				write()
				finished = time.Now()
				return nil
			})
			time.Sleep(length)
			mending := time.Now()
			fault.mend()
			check.NoError(b, done.Wait())
			worst = max(worst, finished.Sub(mending))
		}
		b.ReportMetric(worst.Seconds(), fault.name+"-s")
	}

	for n := range 200 {
		on(b, "target", fmt.Sprintf("echo 0 >%s/enable; echo 1 >%[1]s/enable", portGroup))
		write()
		if n == 19 {
			b.ReportMetric(resident("VmRSS"), "MiB-after-20")
		}
	}
	b.ReportMetric(resident("VmRSS"), "MiB-after-200")
	run(b, "fio", "--name=load", "--rw=randrw", "--bs=1m", "--iodepth=128", "--size=512m", "--ioengine=nbd",
		"--uri=nbd+unix:///0?socket=bench.sock")
	b.ReportMetric(resident("VmHWM"), "MiB-peak")
	b.ReportMetric(0, "ns/op")
	b.Log(run(b, program, "status", "--set", dir))
}
