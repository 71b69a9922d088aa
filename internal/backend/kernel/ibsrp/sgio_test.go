package ibsrp

import (
	"testing"
	"unsafe"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

func TestHeaderHasTheSizeOfLinuxs(t *testing.T) {
	byPointerSize := map[uintptr]uintptr{4: 64, 8: 88}
	check.Equal(t, unsafe.Sizeof(sgHeader{}), byPointerSize[unsafe.Sizeof(uintptr(0))])
}

func TestAccessIsThatOfThePortsGroup(t *testing.T) {
	groups := scsi.PortGroups{Groups: []scsi.PortGroup{{ID: 1}, {ID: 2, State: scsi.AccessStandby}}}
	body := scsi.AppendPortDesignators(scsi.AppendNAA(nil, []byte{0x60, 1}), 1, 2)
	for n := range len(body) + 1 {
		page := scsi.VPD{Page: scsi.PageIdentification, Body: body[:n]}
		want := map[bool]string{true: "standby"}[n == len(body)]
		check.Equal(t, accessOf(page.Append(nil), groups.Append(nil)), want)
	}
}
