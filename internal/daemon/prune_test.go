package daemon

import (
	"encoding/json"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// prune sends the request with which a supervisor removes the disks of LUNs that have gone.
func (h *harness) prune(name string, luns ...uint64) {
	h.t.Helper()
	conn, err := net.Dial("unix", h.client.Dir.Socket())
	check.NoError(h.t, err)
	defer conn.Close()
	r := api.Request{Version: api.ProtocolVersion, Operation: api.OpPrune, Name: name, LUNs: luns}
	check.NoError(h.t, json.NewEncoder(conn).Encode(r))
	var answer api.Response
	check.NoError(h.t, json.NewDecoder(conn).Decode(&answer))
	check.That(h.t, len(answer.Failures) == 0, "got %+v", answer.Failures)
}

func TestOnlyAPersonReplacesAPrunedDisk(t *testing.T) {
	const swapped, returning = 1, 2
	for _, command := range []string{"rescan", "login"} {
		t.Run(command, func(t *testing.T) {
			h := newHarness(t)
			array := h.newArray(3, target.Config{})
			a := h.login(array.address)
			array.disk(swapped).SetMapped(false)
			array.disk(returning).SetMapped(false)
			h.prune(a.Name, swapped, returning)
			check.DeepEqual(t, lunsOf(h.sessions()[0]), []uint64{0})

			h.follow() // a new daemon, which has only the record
			array.disk(swapped).Rename()
			array.disk(swapped).SetMapped(true)
			array.disk(returning).SetMapped(true)
			h.awaitDisks("the same disk", func(a backend.Attachment) bool { return slices.Contains(lunsOf(a), returning) })
			for _, luns := range [][]uint64{nil, {0, swapped}} {
				h.attach(array, resolve.Options{LUNs: luns, Suppressed: resolve.Suppressed(h.root)}, false)
			}
			check.DeepEqual(t, lunsOf(h.sessions()[0]), []uint64{0, returning})

			if command == "login" {
				h.login(array.address)
			} else {
				_, err := h.backend().Rescan(h.context(), a)
				check.NoError(t, err)
			}
			check.Equal(t, h.sessions()[0].Disks[swapped].WWID, array.disk(swapped).WWID())
			check.That(t, !strings.Contains(h.record(a.Name), "pruned"), "the record is\n%s", h.record(a.Name))
		})
	}
}
