package umad

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestSMISubDevicesAreNoPorts(t *testing.T) {
	root := t.TempDir()
	// mlx5_1 is as a port is before ib_cm has been loaded.
	for device, mask := range map[string]string{"mlx5_0": "0xa751e848", "mlx5_1": "0xa750e848", "smi0": "0xa750e848"} {
		dir := filepath.Join(root, "sys/class/infiniband", device, "ports/1")
		check.NoError(t, os.MkdirAll(dir, 0o755))
		for _, item := range []string{
			"../../node_guid 1", "state 4", "phys_state 5", "link_layer InfiniBand", "lid 2", "sm_lid 1", "sm_sl 0",
			"cap_mask " + mask,
		} {
			name, value, _ := strings.Cut(item, " ")
			check.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(value), 0o600))
		}
	}
	describe := func(name string, more ...netlink.Attribute) netlink.Message {
		data, err := netlink.MarshalAttributes(append(more, netlink.Attribute{Type: 2, Data: []byte(name + "\x00")}))
		check.NoError(t, err)
		return netlink.Message{Data: data}
	}
	found, err := ports(root, func() ([]netlink.Message, error) {
		smi := netlink.Attribute{Type: 99, Data: []byte{1}}
		return []netlink.Message{describe("mlx5_0"), describe("smi0", smi), describe("mlx5_1")}, nil
	})
	check.NoError(t, err)
	check.Equal(t, fmt.Sprint(found), "[mlx5_0:1 mlx5_1:1]")

	found, err = ports(root, func() ([]netlink.Message, error) { return nil, unix.EPROTONOSUPPORT })
	check.NoError(t, err)
	check.Equal(t, len(found), 3)
}
