package daemon

import (
	"errors"
	"os"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/pin"
)

func TestReleasedRequest(t *testing.T) { pin.Format[api.Request](t, "request.json") }

func TestReleasedResponse(t *testing.T) { pin.Format[api.Response](t, "response.json") }

// These are the values that the other end of the socket acts on.
func TestReleasedConstants(t *testing.T) {
	check.Equal(t, api.ProtocolVersion, 1)
	check.DeepEqual(t,
		[]api.Operation{
			api.OpAttach, api.OpAttached, api.OpDiscover, api.OpPlan, api.OpProbe, api.OpSettle, api.OpLogout, api.OpRescan,
		},
		[]api.Operation{"attach", "attached", "discover", "plan", "probe", "settle", "logout", "rescan"})
	check.DeepEqual(t,
		[]backend.Frontend{backend.Auto, backend.Kernel, backend.Ublk, backend.NBD, backend.Socket},
		[]backend.Frontend{"auto", "kernel", "ublk", "nbd", "socket"})

	cause := errors.New("cause")
	for want, err := range map[int]error{
		-2: errcode.Skipped(errcode.Suppressed, cause),
		-1: errcode.Skipped(errcode.Denied, cause),
		1:  errcode.Wrap(errcode.Failed, cause, ""),
		2:  errcode.Wrap(errcode.BadInput, cause, ""),
		3:  errcode.Wrap(errcode.NotFound, cause, ""),
		4:  errcode.Wrap(errcode.Refused, cause, ""),
		5:  errcode.Wrap(errcode.TimedOut, cause, ""),
		6:  errcode.Wrap(errcode.InUse, cause, ""),
		7:  errcode.Wrap(errcode.Partial, cause, ""),
	} {
		check.Equal(t, convert.EncodeFailures(err)[0].Code, want)
	}
}

func TestReleasedRecord(t *testing.T) {
	pin.Format[api.Record](t, "record.json")

	released := pin.Samples(t, "record.json")[0]
	dir := rundir.Dir(t.TempDir())
	check.NoError(t, os.Mkdir(string(dir)+"/sessions", 0o755))
	check.NoError(t, os.WriteFile(string(dir)+"/sessions/srp0.json", released, 0o644))
	records, err := dir.Records()
	check.NoError(t, err)
	check.Equal(t, len(records), 1)
	pin.Value(t, released, records[0])
}
