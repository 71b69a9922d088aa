package labtest

import (
	"bytes"
	"fmt"
	"math/bits"
	"net"
	"slices"
	"sync"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// HoldUp cuts an address of the target off, starting with the next FUA write. An earlier cut could catch one of the
// daemon's own commands instead, and the write would never be sent. HoldUp keeps the data packets that the client sends
// there. The result mends the cut and checks that they hold a write. Its own result delivers them.
func HoldUp(t *testing.T, addr string) (mend func(write []byte) (deliver func())) {
	t.Helper()
	take := KeepPackets(t, addr)
	// The first rule matches the first packet of a SEND, and then the CDB of a WRITE (10) with FUA.
	Run(t, "nft", fmt.Sprintf(`table bridge hold {
		set cut { type ipv4_addr; flags dynamic; }
		chain postrouting {
			type filter hook postrouting priority 0
			ip daddr %s udp dport 4791 @th,64,8 { 0, 4 } @th,416,16 0x2a08 add @cut { ip daddr }
			ip daddr @cut udp dport 4791 drop
			ip saddr @cut udp dport 4791 drop
		}
	}`, addr))
	uncut := sync.OnceFunc(func() { Run(t, "nft", "delete table bridge hold") })
	t.Cleanup(uncut)
	return func(write []byte) func() {
		t.Helper()
		held := take(write)
		uncut()
		return func() { Deliver(t, "tap-target", held) }
	}
}

func packetSocket(t *testing.T, link string, protocol uint16) int {
	t.Helper()
	device, err := net.InterfaceByName(link)
	check.NoError(t, err)
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK, 0)
	check.NoError(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	check.NoError(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64<<20))
	addr := &unix.SockaddrLinklayer{Ifindex: device.Index, Protocol: bits.ReverseBytes16(protocol)}
	check.NoError(t, unix.Bind(fd, addr))
	return fd
}

// KeepPackets copies the data packets that the client sends to addr.
// The result returns those so far, after checking that they hold a write.
func KeepPackets(t *testing.T, addr string) (take func(write []byte) [][]byte) {
	t.Helper()
	in := packetSocket(t, "tap-client", unix.ETH_P_ALL)
	return func(write []byte) (held [][]byte) {
		t.Helper()
		for b := make([]byte, 1<<16); ; {
			n, err := unix.Read(in, b)
			if err != nil {
				break
			}
			packet := gopacket.NewPacket(b[:n], layers.LayerTypeEthernet, gopacket.Default)
			udp, ok := packet.TransportLayer().(*layers.UDP)
			if ok && udp.DstPort == ib.RoCEPort && packet.NetworkLayer().NetworkFlow().Dst().String() == addr &&
				ib.Opcode(udp.Payload[0]).Reliable() {
				clear(udp.Contents[6:]) // the guest has left its checksum to the device
				held = append(held, packet.Data())
			}
		}
		start := write[:min(len(write), 64)]
		check.That(t, slices.ContainsFunc(held, func(b []byte) bool { return bytes.Contains(b, start) }),
			"the write is not among %d packets", len(held))
		return held
	}
}

// Deliver sends frames to the guest behind a link.
func Deliver(t *testing.T, link string, frames [][]byte) {
	t.Helper()
	out := packetSocket(t, link, 0)
	for _, frame := range frames {
		_, err := unix.Write(out, frame)
		check.NoError(t, err)
	}
}
