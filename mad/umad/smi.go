package umad

import (
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// The numbers are those of rdma_netlink.h.
const (
	getDevices     = 5<<10 | 1 // RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET
	attrDeviceName = 2
	attrDeviceType = 99
	deviceTypeSMI  = 1
)

// mayBeSMI is false for a port that offers connection management, which no SMI sub-device does.
// It proves nothing if it is true: an ordinary port offers that only once ib_cm is loaded.
func mayBeSMI(port *sysfs.Dir) bool {
	const supportsCM = 1 << 16
	return port.Has("cap_mask") && port.Number("cap_mask")&supportsCM == 0
}

// describeDevices returns RDMA netlink's message for each device.
func describeDevices() ([]netlink.Message, error) {
	conn, err := netlink.Dial(unix.NETLINK_RDMA, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	request := netlink.Header{Type: getDevices, Flags: netlink.Request | netlink.Dump}
	return conn.Execute(netlink.Message{Header: request})
}

// smiDevices returns the names of the sub-devices that carry only subnet management, for an adapter with
// several planes. Only netlink shows the type. A device that it says nothing about counts as an ordinary one.
func smiDevices(describe func() ([]netlink.Message, error)) map[string]bool {
	devices := make(map[string]bool)
	messages, err := describe()
	if err != nil {
		return devices
	}
	for _, m := range messages {
		attributes, err := netlink.NewAttributeDecoder(m.Data)
		if err != nil {
			continue
		}
		name, smi := "", false
		for attributes.Next() {
			switch attributes.Type() {
			case attrDeviceName:
				name = attributes.String()
			case attrDeviceType:
				smi = attributes.Uint8() == deviceTypeSMI
			}
		}
		devices[name] = smi
	}
	return devices
}
