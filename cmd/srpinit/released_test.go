package main

import (
	"testing"

	"github.com/srpinit/srpinit/internal/pin"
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
	t.Run("status and rescan", func(t *testing.T) { pin.Format[statusResult](t, "sessions.json") })
	t.Run("target", func(t *testing.T) { pin.Format[targetResult](t, "target.json") })
	t.Run("up and down", func(t *testing.T) { pin.Format[stepsResult](t, "steps.json") })
	t.Run("version", func(t *testing.T) { pin.Format[versionResult](t, "version.json") })
}
