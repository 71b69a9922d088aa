package attach

import (
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/errcode"
)

// CheckLUNs fails unless there is a disk, and one at each wanted LUN.
func CheckLUNs[D any](wanted []uint64, disks []D, number func(D) uint64, initiator string) error {
	absent := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(wanted))), func(n uint64) bool {
		return slices.ContainsFunc(disks, func(d D) bool { return number(d) == n })
	})
	what := "no disk"
	if len(absent) > 0 {
		what += " at LUN " + strings.Trim(fmt.Sprint(absent), "[]")
	} else if len(disks) > 0 {
		return nil
	}
	return errcode.Wrap(errcode.NotFound, fmt.Errorf("the login worked, but the target shows %s", what),
		fmt.Sprintf("Check which LUNs the target maps to initiator %s.", initiator))
}
