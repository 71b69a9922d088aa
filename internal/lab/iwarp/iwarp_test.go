//go:build lab

package iwarp

import "testing"

const (
	stated = ids + ",dest=203.0.113.2:5555"
	// clientID has the client's MAC address in its extension. The kernel's half is zero.
	clientID  = "505400fffe0000030000000000000000"
	portGroup = "/sys/kernel/config/target/srpt/0x52540000010200000000000000000000/tpgt_1"
	vlanGroup = "/sys/kernel/config/target/srpt/0x52540000050200000000000000000000/tpgt_1"
)

// Linux's target writes as soon as it has accepted a login, and siw drops the connection if those bytes arrive together
// with the acceptance. That ends more than half of the attempts, each at once.
const (
	// patient repeats the command after it. One run would soon pause for 10 s between its attempts.
	patient = `again() { for n in $(seq 30); do "$@" && return; done; return 1; }
		SRPINIT_LOGIN_ATTEMPTS=8 SRPINIT_LOGIN_BACKOFF=1ms again `
	// insist repeats the shell function try, which makes one attempt.
	insist = "for n in $(seq 60); do try && exit; echo attempt $n has failed; done; exit 1"
)

// Linux's target listens on an IPv6 socket if it can, and then refuses IPv4 over iWARP.
const (
	listener     = "/sys/kernel/config/target/srpt/discovery_auth/rdma_cm_port"
	listenOnBoth = "echo 0 >" + listener + "; echo 5555 >" + listener
	listenOnIPv4 = "echo 0 >" + listener + `
		perl -MIO::Socket::IP -e '
			$held = IO::Socket::IP->new(LocalHost => "::", LocalPort => 5555, V6Only => 1, ReuseAddr => 1, Listen => 1) or die;
			exit(system("echo 5555 >` + listener + `") != 0)'`
)

// addTargetPort puts siw on an interface of the target, and offers LUN 0 there. siw listens on no VLAN above it.
func addTargetPort(t *testing.T, link, group string) {
	t.Helper()
	on(t, "target", "rdma link add siw_"+link+" type siw netdev "+link+"; mkdir -p "+group+"/lun/lun_0; cd "+group+
		"; ln -s /sys/kernel/config/target/core/fileio_0/disk0 lun/lun_0/disk; echo 1 >enable")
}

func admit(t *testing.T, group, id string) {
	t.Helper()
	on(t, "target", "cd "+group+"; mkdir -p acls/0x"+id+"/lun_0; ln -s $PWD/lun/lun_0 acls/0x"+id+"/lun_0/lun")
}

// wantIWARP checks that out has the parts, and no word of RoCE.
func wantIWARP(t *testing.T, out string, parts ...string) {
	t.Helper()
	wantText(t, out, parts...)
	wantNoText(t, out, "RoCE", "4791")
}

// TestIWARP has siw on the client, and on the target's second port.
func TestIWARP(t *testing.T) {
	on(t, "target", `modprobe -a siw 8021q
		rdma link delete rxe1
		ip link add link eth0 name vlan5 address 52:54:00:00:05:02 up type vlan id 5
		ip address add 2001:db8:5::2/64 dev vlan5 nodad`)
	addTargetPort(t, "eth1", portGroup)
	addTargetPort(t, "vlan5", vlanGroup)
	admit(t, portGroup, clientID)
	on(t, "client", `modprobe siw
		rdma link add siw0 type siw netdev eth0
		ip link add link eth0 name vlan5 up type vlan id 5
		ip address add 2001:db8:5::3/64 dev vlan5 nodad`)
	t.Cleanup(func() { on(t, "client", "ip link delete vlan5; rdma link delete siw0") })

	t.Cleanup(func() { on(t, "target", listenOnBoth) })
	on(t, "target", listenOnIPv4)
	step(t, "mistakes", func(t *testing.T) {
		const form = "id_ext=HEX,ioc_guid=HEX,dest=HOST:PORT"
		wantIWARP(t, exits(t, 2, "client", "srpinit login 203.0.113.2:5555 --frontend kernel"), "iWARP port siw0:1", form)
		wantIWARP(t, exits(t, 5, "client", "srpinit login 203.0.113.2:5555 --set mad.attempts=1"), form)
		wantIWARP(t, exits(t, 3, "client", "srpinit list"), "siw0:1 is iWARP", form)
		wantIWARP(t, exits(t, 4, "client", "srpinit login "+ids+",dest=203.0.113.2:5556"), "refused the TCP connection")
		wantIWARP(t, exits(t, 5, "client", "srpinit login --set login.attempts=1 "+ids+",dest=203.0.113.77:5555"),
			"up with iWARP")
	})
	step(t, "a target with RoCEv2 is reached from userspace", func(t *testing.T) {
		const overUDP = " " + ids + ",dest=192.0.2.2:5555"
		wantText(t, on(t, "client", "srpinit doctor"+overUDP), "admits initiator 0000000000000000505400fffe000003")
		names := on(t, "client", "srpinit identity"+overUDP)
		wantText(t, names, "0000000000000000505400fffe000003")
		wantNoText(t, names, clientID)
		out := on(t, "client", "srpinit login"+overUDP+"; srpinit login 192.0.2.2:5555; "+
			"echo sessions $(ls /run/srpinit/sessions/*.json | wc -l) hosts $(ls /sys/class/scsi_host | wc -l)")
		wantText(t, out, "/dev/ublkb0", "sessions 1 hosts 0")
		wantNoText(t, out, "may take the packets")

		// The daemon has the UDP port now, so it does the asking.
		const identify = "srpinit identity id_ext=1,ioc_guid=1,dest="
		wantNoText(t, on(t, "client", identify+"192.0.2.2:5556"), clientID)
		wantText(t, on(t, "client", identify+"192.0.2.77:5556"), clientID)
	})
	step(t, "up, doctor and down", func(t *testing.T) {
		wantIWARP(t, on(t, "client", "try() { srpinit doctor --login "+stated+"; }; "+insist),
			"siw0:1 is up", "admits initiator "+clientID)
		const file = " --config iwarp.yaml"
		on(t, "client", "echo 'targets: [{name: array, address: \""+stated+"\"}]' >iwarp.yaml")
		on(t, "client", patient+"srpinit up"+file)
		wantIWARP(t, on(t, "client", "srpinit login "+stated+"; srpinit up"+file+"; srpinit status --check"+file+
			"; srpinit doctor"+file+"; echo hosts $(ls /sys/class/scsi_host | wc -l)"),
			"the kernel's iWARP", "siw0:1", "hosts 1")
		on(t, "client", "srpinit down"+file+"; test ! -e /dev/sda")
	})
	step(t, "another program's session", func(t *testing.T) {
		admit(t, portGroup, "00000000000000000000000000000000")
		on(t, "client", "try() { echo "+stated+" >/sys/class/infiniband_srp/srp-siw0-1/add_target; }; "+insist)
		wantIWARP(t, on(t, "client", "srpinit login "+stated+"; echo hosts $(ls /sys/class/scsi_host | wc -l)"), "hosts 1")
		on(t, "client", "srpinit logout "+stated+"; test ! -e /dev/sda")
	})
	step(t, "outages", func(t *testing.T) {
		const (
			writeBehind = "rm -f written; (" + write + "; touch written) >write.log 2>&1 &"
			awaitWrite  = "timeout 150 sh -c 'until [ -e written ]; do sleep 0.1; done'; srpinit status --check"
		)
		on(t, "client", patient+"srpinit login --set kernel.reconnect_delay=1 "+stated)

		run(t, "ip", "link", "set", "tap-second", "down")
		t.Cleanup(func() { run(t, "ip", "link", "set", "tap-second", "up") })
		wantIWARP(t, on(t, "client", "! srpinit status --check"), "unreachable", "no longer answers pings")
		on(t, "client", writeBehind+"\nuntil grep -q '[1-9]' /sys/block/sda/inflight; do sleep 0.1; done")
		run(t, "ip", "link", "set", "tap-second", "up")
		on(t, "client", awaitWrite)
		wantWritten(t)

		on(t, "target", "echo 0 >"+portGroup+"/enable")
		on(t, "client", writeBehind+`
			timeout 60 sh -c 'until grep -qv ^0 /sys/class/srp_remote_ports/*/failed_reconnects; do sleep 0.1; done'`)
		wantIWARP(t, on(t, "client", "! srpinit status --check"), "refuses each reconnect")
		on(t, "target", "echo 1 >"+portGroup+"/enable")
		on(t, "client", awaitWrite)
		wantWritten(t)
	})
	on(t, "target", listenOnBoth)
	step(t, "refusal, and IPv6 on a VLAN", func(t *testing.T) {
		// On this interface the target has RoCEv2 too, so the port must be named.
		const target = " --via siw0 '" + ids + ",dest=[2001:db8:5::2]:5555'"
		wantIWARP(t, on(t, "client", "srpinit identity"+target), "siw0:1", "kernel path", "0x"+clientID)
		wantIWARP(t, exits(t, 4, "client", "srpinit login"+target), "refused the login", "its GID: 0x"+clientID)
		wantText(t, on(t, "target", "dmesg | grep Rejected | tail -n 1"), "Rejected login for initiator")
		admit(t, vlanGroup, clientID)
		wantIWARP(t, on(t, "client", patient+"srpinit login"+target+"; "+write), "initiator "+clientID, "on siw0:1")
		wantWritten(t)
	})
}
