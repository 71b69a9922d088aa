//go:build lab

package lab

import (
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
)

func TestStatsAgreeWithFio(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		d := driver.login(t, openTarget)
		labtest.CompareStatsWithFio(t, clientProgram, d.LUNs[1].Device, 1)
		t.Log("\n" + inClient(t, 0, "stats", d.LUNs[0].Device, d.LUNs[1].Device, openTarget))
	})
}
