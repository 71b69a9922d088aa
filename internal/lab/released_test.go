//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// releasedProgram is the first release's srpinit in the client.
const releasedProgram = "/tmp/released/srpinit"

func installFirstRelease(t *testing.T) {
	t.Helper()
	built := filepath.Join(shared, "released")
	_, err := labtest.Output("sh", "-ec", `git -C ../.. archive `+firstRelease+` | tar -xC "$0"
		go -C "$0" build -trimpath -o "$1" ./cmd/srpinit`, t.TempDir(), built)
	check.NoError(t, err)
	on(t, "client", "install -D "+built+" "+releasedProgram)
	t.Cleanup(func() { on(t, "client", "rm -r "+filepath.Dir(releasedProgram)) })
}

// loginBothWithFirstRelease is loginBoth with that release's daemon.
func loginBothWithFirstRelease(t *testing.T, args string) (both pair) {
	t.Helper()
	on(t, "client", "while pgrep -x srpinit; do sleep 0.1; done") // so that this login starts a daemon
	logoutAtTheEnd(t)
	for i, driver := range drivers {
		var result struct{ Sessions []clientSession }
		out := on(t, "client",
			fmt.Sprintf("%s login %s --frontend %s --initiator-ext %d --json 2>/dev/null", releasedProgram, args, driver, i))
		check.NoError(t, json.Unmarshal([]byte(out), &result))
		both = append(both, devices{result.Sessions[0], t})
	}
	on(t, "client", "test /proc/"+daemonPID+"/exe -ef "+releasedProgram)
	return both
}

// The first release uses one path at a time. Its successor uses both, and can lose the one that was in use.
func TestTakeoverFromTheFirstRelease(t *testing.T) {
	installFirstRelease(t)
	for name, stop := range map[string]string{
		"stopped": "kill $pid",
		"killed":  "kill -KILL $(awk '/^PPid/ {print $2}' /proc/$pid/status) $pid",
	} {
		t.Run(name, func(t *testing.T) {
			both := loginBothWithFirstRelease(t, openTarget+" "+secondPort)
			finish := both.startFio(12, "--rate=,512k")
			on(t, "client", "pid="+daemonPID+"; "+stop+"; while [ -e /proc/$pid/fd/0 ]; do sleep 0.1; done")
			both.wantWaiting("stopped")

			writes := filter(t, "ip daddr 192.0.2.2 "+write10+"counter", "ip daddr 203.0.113.2 "+write10+"counter")
			inClient(t, 0, "rescan")
			on(t, "client", "test /proc/"+daemonPID+"/exe -ef "+clientProgram)
			await(t, "writes on both paths", func() bool {
				n := writes()
				return n[2] > 0 && n[3] > 0
			})
			both.wantWaiting("running")
			filter(t, "ip daddr 192.0.2.2 "+dropAll, "ip saddr 192.0.2.2 "+dropAll)
			finish()
			for _, d := range both {
				check.DeepEqual(t, d.status().LUNs, d.LUNs)
			}
		})
	}
}
