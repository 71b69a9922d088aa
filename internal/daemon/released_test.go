package daemon

import (
	"os"
	"testing"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/pin"
)

func TestReleasedRequest(t *testing.T) { pin.Format[request](t, "request.json") }

func TestReleasedResponse(t *testing.T) { pin.Format[response](t, "response.json") }

// These are the values that the other end of the socket acts on.
func TestReleasedConstants(t *testing.T) {
	check.Equal(t, protocolVersion, 1)
	check.DeepEqual(t,
		[]operation{opAttach, opAttached, opDiscover, opPlan, opProbe, opSettle, opLogout, opRescan},
		[]operation{"attach", "attached", "discover", "plan", "probe", "settle", "logout", "rescan"})
	check.DeepEqual(t,
		[]attach.Kind{
			attach.Held, attach.Denied, attach.Failed, attach.BadInput, attach.NotFound,
			attach.Refused, attach.TimedOut, attach.InUse, attach.Partial,
		},
		[]attach.Kind{-2, -1, 1, 2, 3, 4, 5, 6, 7})
	check.DeepEqual(t,
		[]attach.Frontend{attach.Auto, attach.Kernel, attach.Ublk, attach.NBD, attach.Socket},
		[]attach.Frontend{"auto", "kernel", "ublk", "nbd", "socket"})
}

func TestReleasedRecord(t *testing.T) {
	pin.Format[record](t, "record.json")

	released := pin.Samples(t, "record.json")[0]
	dir := Dir(t.TempDir())
	check.NoError(t, os.Mkdir(string(dir)+"/sessions", 0o755))
	check.NoError(t, os.WriteFile(string(dir)+"/sessions/srp0.json", released, 0o644))
	records, err := dir.load()
	check.NoError(t, err)
	check.Equal(t, len(records), 1)
	pin.Value(t, released, records[0])
}
