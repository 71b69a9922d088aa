package labtest

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// Work is a benchmark's load, in fio's words.
type Work struct {
	Pattern, Block string
	Depth          int
}

// String names the work as the tables of docs/performance.md do.
func (w Work) String() string { return fmt.Sprintf("%s %s at depth %d", w.Block, w.Pattern, w.Depth) }

// UsualWorks are the five of docs/performance.md.
var UsualWorks = []Work{
	{"randread", "4k", 1}, {"randread", "4k", 32}, {"randwrite", "4k", 32}, {"read", "1m", 8}, {"write", "1m", 8},
}

// Fill leaves no holes in the first mebibytes of a LUN.
func Fill(b *testing.B, lun, mebibytes int) {
	b.Helper()
	On(b, "target", fmt.Sprintf(
		"head -c 1M /dev/urandom >/tmp/fill; for _ in {1..%d}; do cat /tmp/fill; done 1<>/run/guest/lun%d.img",
		mebibytes, lun))
}

// IOPS has fio do each work in turn, on the first mebibytes of a device of the client.
func IOPS(b *testing.B, device string, mebibytes int, works []Work, runtime time.Duration) (rates []float64) {
	b.Helper()
	args := fmt.Sprintf("fio --output-format=json --filename=%s --allow_file_create=0 --size=%dm --direct=1 "+
		"--ioengine=libaio --time_based --runtime=%dms --ramp_time=500ms",
		device, mebibytes, runtime.Milliseconds())
	for i, w := range works {
		args += fmt.Sprintf(" --name=%d --stonewall --rw=%s --bs=%s --iodepth=%d", i, w.Pattern, w.Block, w.Depth)
	}
	var result struct {
		Jobs []struct{ Read, Write struct{ IOPS float64 } }
	}
	check.NoError(b, json.Unmarshal([]byte(On(b, "client", args)), &result))
	for _, job := range result.Jobs {
		rates = append(rates, job.Read.IOPS+job.Write.IOPS)
	}
	return rates
}
