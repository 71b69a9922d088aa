//go:build lab

package lab

import (
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
)

func TestStatsAgreeWithFio(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		d := driver.login(t, openTarget)
		labtest.CompareStatsWithFio(t, clientProgram, d.LUNs[1].Device, 1)
		t.Log("\n" + inClient(t, 0, "stats",
			"/0 "+filepath.Base(d.LUNs[0].Device), "/1 "+filepath.Base(d.LUNs[1].Device), openTarget))
	})
}
