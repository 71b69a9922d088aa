package main

import (
	"net/netip"
	"os"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/pin"
)

func TestReleasedJSON(t *testing.T) {
	t.Run("bench", func(t *testing.T) { pin.Format[benchResult](t, "bench.json") })
	t.Run("boot", func(t *testing.T) { pin.Format[bootPlan](t, "boot.json") })
	t.Run("demo", func(t *testing.T) { pin.Format[demoResult](t, "demo.json") })
	t.Run("doctor", func(t *testing.T) { pin.Format[doctorResult](t, "doctor.json") })
	t.Run("identity", func(t *testing.T) { pin.Format[identityResult](t, "identity.json") })
	t.Run("list", func(t *testing.T) { pin.Format[listResult](t, "list.json") })
	t.Run("list --watch", func(t *testing.T) { pin.Format[eventJSON](t, "watch.json") })
	t.Run("login", func(t *testing.T) { pin.Format[loginResult](t, "sessions.json") })
	t.Run("logout", func(t *testing.T) { pin.Format[logoutResult](t, "sessions.json") })
	t.Run("rescan", func(t *testing.T) { pin.Format[rescanResult](t, "sessions.json") })
	t.Run("status", func(t *testing.T) { pin.Format[statusResult](t, "sessions.json") })
	t.Run("target", func(t *testing.T) { pin.Format[targetResult](t, "target.json") })
	t.Run("up and down", func(t *testing.T) { pin.Format[stepsResult](t, "steps.json") })
	t.Run("version", func(t *testing.T) { pin.Format[versionResult](t, "version.json") })
}

// The types above can keep their form while a command spells a value in a new way. This runs the commands.
func TestReleasedOutput(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: pin.Path(""), RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
			env.Setenv("A", addr.String())
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			env.Defer(func() { stopDaemon(env.WorkDir) })
			return err
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits": exits, "await": await, "random": random, "port": port, "expand": expand, "released": released,
		},
	})
}

// released OUTPUT GOLDEN checks that a command's JSON has all that the golden file has.
func released(ts *testscript.TestScript, _ bool, args []string) {
	golden := os.Expand(ts.ReadFile(args[1]), ts.Getenv)
	pin.JSON(script{ts}, []byte(golden), []byte(ts.ReadFile(args[0])))
}

// script lets assertions fail a script.
type script struct{ *testscript.TestScript }

func (script) Helper() {}
