//go:build lab

package verbs

import (
	"os"
	"testing"
)

// siw has no memory windows, so the session must choose the pools by itself.
func TestDataOnIWARP(t *testing.T) {
	for _, guest := range []string{"target", "client"} {
		on(t, guest, "MODPROBE_OPTIONS='-d "+os.Getenv(driversVariable)+`' modprobe siw
			rdma link delete rxe1; rdma link add siw1 type siw netdev eth1`)
	}
	// Linux's target listens on an IPv6 socket, which refuses IPv4 over iWARP. Its ACL there must be an initiator ID.
	const addAddress = "ip address add 2001:db8:5::3/64 dev eth1 nodad"
	on(t, "client", addAddress)
	on(t, "target", `ip address add 2001:db8:5::2/64 dev eth1 nodad
		group=/sys/kernel/config/target/srpt/0x52540000010200000000000000000000/tpgt_1
		acl=$group/acls/0x00000000000000170000000000000017
		mkdir -p $group/lun/lun_0 $acl/lun_0; ln -s /sys/kernel/config/target/core/fileio_0/disk0 $group/lun/lun_0/disk
		ln -s $group/lun/lun_0 $acl/lun_0/lun; echo 1 >$group/enable`)
	// siw drops a connection whose first bytes arrive together with its acceptance, which ends about every other login.
	const patient = "--set login.attempts=30 --set login.backoff=1ms "
	survive(t, patient+"--initiator-guid 17 --initiator-ext 17 --via siw1 '"+ids+",dest=[2001:db8:5::2]:5555'",
		outage("the port goes down", "ip link set eth1 down", "ip link set eth1 up; "+addAddress))
}
