package roce

import (
	"net"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestGUIDComesFromThePermanentMAC(t *testing.T) {
	permanent, current := net.HardwareAddr{0x52, 0x54, 0, 0, 0, 3}, net.HardwareAddr{0, 1, 2, 3, 4, 5}
	check.Equal(t, macGUID(permanent, current), 0x505400fffe000003) // rxe's, in the captures
	check.Equal(t, macGUID(nil, current), 0x020102fffe030405)
	check.Equal(t, macGUID(make(net.HardwareAddr, 6), nil), 0)
}
