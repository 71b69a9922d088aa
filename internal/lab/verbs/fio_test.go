//go:build lab

package verbs

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	// verifyFlags put a checksum and the offset in every 4 KiB.
	verifyFlags = "--name=verify --verify=crc32c --verify_interval=4k --verify_fatal=1 --verify_state_save=0 " +
		"--allow_file_create=0 "
	// writeFlags mix immediate data, RDMA and the largest transfers. The rate makes LUN 0 last for two minutes.
	writeFlags = "--rw=write --bssplit=4k/80:16k/10:128k/8:1m/2 --iodepth=16 --verify_backlog=64 --rate=,8m "
	lun0File   = "/run/guest/lun0.img"
)

// writer is fio in the client. It writes an emptied LUN 0 from its start, and reads each block back soon after.
// No block is written twice, so the backing file ends up as a witness of the whole run.
type writer struct{ t *testing.T }

// startWriter returns once data arrives in the target. The session's first LUN must be LUN 0.
func startWriter(t *testing.T, u user, s session) writer {
	t.Helper()
	disk := "--direct=1 --ioengine=libaio --filename=" + s.LUNs[0].Device
	if uri := s.LUNs[0].URI; uri != "" {
		disk = "--ioengine=nbd --size=1g --uri='" + uri + "'"
	}
	on(t, "target", "fallocate --punch-hole --length 1G "+lun0File)
	on(t, "client", fmt.Sprintf(`rm -f fio.*
		(set +e; %sfio %s --thread --output-format=json >fio.json 2>fio.out & echo $! >fio.pid
			wait; : >fio.end) &>/dev/null &
		until [ -s fio.pid ]; do sleep 0.05; done`, u, verifyFlags+writeFlags+disk))
	t.Cleanup(func() { on(t, "client", "[ -e fio.end ] || kill $(cat fio.pid)") })
	w := writer{t}
	w.awaitProgress()
	return w
}

// stored returns how many bytes of LUN 0 have been written.
func (w writer) stored() int {
	w.t.Helper()
	return number(w.t, on(w.t, "target", "du --block-size=1 "+lun0File+" | cut -f 1"))
}

// awaitProgress waits until several times more has been written than is usually in flight.
func (w writer) awaitProgress() {
	w.t.Helper()
	goal := w.stored() + 6<<20
	await(w.t, "fio to write more", func() bool {
		on(w.t, "client", "[ ! -e fio.end ] || { cat fio.out; false; }; sleep 0.3")
		return w.stored() >= goal
	})
}

// finish stops fio, which must have had no error, and finds all that it has written in the backing file.
func (w writer) finish() {
	t := w.t
	t.Helper()
	w.awaitProgress()
	out := on(t, "client", "kill $(cat fio.pid); until [ -e fio.end ]; do sleep 0.1; done; sed -n '/^{/,$p' fio.json")
	var result struct {
		Jobs []struct {
			Error       int
			Read, Write struct {
				Bytes int `json:"io_bytes"`
			}
		}
	}
	check.NoError(t, json.Unmarshal([]byte(out), &result))
	job := result.Jobs[0]
	check.That(t, job.Error == 0 && job.Read.Bytes > job.Write.Bytes/2, "fio reports %+v", job)
	t.Logf("fio has written %d MiB, and read %d MiB back", job.Write.Bytes>>20, job.Read.Bytes>>20)

	check.Equal(t, w.stored(), job.Write.Bytes)
	on(t, "target", fmt.Sprintf("dd if=%s of=%s/stored bs=1M count=%d iflag=count_bytes status=none", lun0File,
		labtest.Dir(), job.Write.Bytes))
	wantText(t, run(t, "fio", strings.Fields(verifyFlags+"--rw=read --bs=4k --filename=stored")...), "err= 0", "READ:")
}

func number(t *testing.T, text string) int {
	t.Helper()
	n, err := strconv.Atoi(strings.TrimSpace(text))
	check.NoError(t, err)
	return n
}
