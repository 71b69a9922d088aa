package labtest

import (
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// transfers is one direction of a disk or a path, as `srpinit stats --json` prints it.
type transfers struct {
	IOPS            float64
	BytesPerSecond  float64 `json:"bytes_per_second"`
	Latency         float64 `json:"latency_seconds"`
	Requests, Bytes float64
}

type figures struct{ Read, Write transfers }

type sample struct {
	Interval float64 `json:"interval_seconds"`
	Disks    []struct {
		figures
		Paths []figures
	}
}

// fioResult is one direction of a job, as fio prints it.
type fioResult struct {
	Requests float64                `json:"total_ios"`
	Bytes    float64                `json:"io_bytes"`
	Latency  struct{ Mean float64 } `json:"lat_ns"`
}

// CompareStatsWithFio has fio read a device of the client, and then overwrite it. `srpinit stats` must agree with it.
func CompareStatsWithFio(t *testing.T, program, device string, paths int) {
	t.Helper()
	for _, direction := range []string{"read", "write"} {
		samples, fio := watchFio(t, program, device, direction)
		var got transfers
		var seconds float64
		for _, s := range samples {
			check.That(t, len(s.Disks) == 1 && len(s.Disks[0].Paths) == paths, "got %+v", s)
			disk := s.Disks[0].of(direction)
			got.Requests += disk.IOPS * s.Interval
			got.Bytes += disk.BytesPerSecond * s.Interval
			seconds += disk.Latency * disk.IOPS * s.Interval
			var onPaths float64
			for _, p := range s.Disks[0].Paths {
				onPaths += p.of(direction).IOPS
			}
			check.That(t, math.Abs(onPaths-disk.IOPS) < 0.01, "the paths do not add up: %+v", s)
		}
		latency, fioLatency := seconds/got.Requests*1e3, fio.Latency.Mean/1e6
		t.Logf("%s: stats has %.0f requests, %.0f bytes, %.2f ms; fio has %.0f, %.0f, %.2f ms", direction, got.Requests,
			got.Bytes, latency, fio.Requests, fio.Bytes, fioLatency)
		// The kernel merges a few neighbours. fio's latency includes the layers above the path.
		if math.Abs(got.Requests/fio.Requests-1) > 0.02 || math.Abs(got.Bytes/fio.Bytes-1) > 0.01 ||
			latency > fioLatency*1.05 || latency < fioLatency/4 {
			t.Error("they differ too much")
		}
	}
}

func (f figures) of(direction string) transfers {
	if direction == "read" {
		return f.Read
	}
	return f.Write
}

// watchFio returns samples that begin before a job and end after it.
func watchFio(t *testing.T, program, device, direction string) (samples []sample, fio fioResult) {
	t.Helper()
	out := On(t, "client", fmt.Sprintf(`: >/tmp/samples
		%s stats %s --watch --interval 1s --json >/tmp/samples 2>/tmp/stats.log & stats=$!
		await() {
			until [ $(wc -l </tmp/samples) -ge $1 ]; do kill -0 $stats || { cat /tmp/stats.log; false; }; sleep 0.2; done
		}
		await 1
		fio --name=stats --filename=%[2]s --rw=rand%s --bs=16k --iodepth=8 --direct=1 --ioengine=libaio \
			--time_based --runtime=4 --output-format=json --output=/tmp/fio.json >/dev/null
		await $(($(wc -l </tmp/samples) + 2))
		kill $stats; wait $stats; cat /tmp/fio.json /tmp/samples`, program, device, direction))
	decoder := json.NewDecoder(strings.NewReader(out))
	var result struct {
		Jobs []struct{ Read, Write fioResult }
	}
	check.NoError(t, decoder.Decode(&result))
	for decoder.More() {
		var s sample
		check.NoError(t, decoder.Decode(&s))
		samples = append(samples, s)
	}
	if direction == "read" {
		return samples, result.Jobs[0].Read
	}
	return samples, result.Jobs[0].Write
}
