//go:build lab

package bench_test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const iqn = "iqn.2026-01.test.srpinit:bench"

func startTGT(b *testing.B, file string) {
	control := strconv.Itoa(1 + os.Getpid()%30000)
	background(b, "tgtd", "-f", "-C", control, "--iscsi", "portal=127.0.0.1:3260")
	deadline := time.Now().Add(time.Minute)
	for {
		err := exec.CommandContext(b.Context(), "tgtadm", "-C", control, "-m", "sys", "-o", "show").Run()
		if err == nil {
			break
		}
		check.That(b, time.Now().Before(deadline), "tgtd did not start")
	}
	steps := []string{"-m target -o new -T " + iqn, "-m logicalunit -o new -l 1 -b " + file, "-m target -o bind -I ALL"}
	for _, step := range steps {
		output(b, "tgtadm", strings.Fields("-C "+control+" -L iscsi -t 1 "+step)...)
	}
}

// BenchmarkPathAgainstISCSI reads one file in tmpfs through srpinit's two ends and through iscsi-perf and tgt.
// It needs root, tgt and libiscsi-bin.
func BenchmarkPathAgainstISCSI(b *testing.B) {
	program, disk := prepare(b)
	startTGT(b, disk)
	serve(b, program, "target", "--listen", "127.0.0.1", disk)
	for i, w := range []work{{4 << 10, 1, true}, small, large} {
		const format = "-t %.0f -b %d -m %d iscsi://127.0.0.1/%s/1"
		theirArgs := strings.Fields(fmt.Sprintf(format, turn.Seconds(), w.size/512, w.depth, iqn))
		if w.random {
			theirArgs = slices.Insert(theirArgs, 0, "-r")
		}
		row := table.Row{Work: "`bench`: " + w.String(), Peer: "iSCSI", Goal: []float64{1.5, 2.5, 2.5}[i]}
		compare(b, row, w.rate(b, program, "127.0.0.1"), func() float64 { return runTheirs(b, theirArgs) })
	}
}

func runTheirs(b *testing.B, args []string) float64 {
	out := output(b, "iscsi-perf", args...)
	averages := regexp.MustCompile(`iops average (\d+)`).FindAllStringSubmatch(out, -1)
	check.That(b, len(averages) > 0, "iscsi-perf printed no average:\n%s", out)
	iops, err := strconv.ParseFloat(averages[len(averages)-1][1], 64)
	check.NoError(b, err)
	return iops
}
