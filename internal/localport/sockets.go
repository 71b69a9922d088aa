package localport

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// readOwnEndpoints returns the local addresses on which any process has RoCE's UDP port, or will need it.
func (p *Ports) readOwnEndpoints() (addrs []netip.Addr) {
	if p.env.Reserved != nil {
		addrs = p.env.Reserved()
	}
	tables := sysfs.At(p.env.Root, "proc/net")
	var bound []netip.Addr
	for line := range strings.Lines(tables.Text("udp") + "\n" + tables.Text("udp6")) {
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		if digits, ok := strings.CutSuffix(fields[1], fmt.Sprintf(":%04X", ib.RoCEPort)); ok {
			bound = append(bound, socketAddress(digits))
		}
	}
	for i := range interfaces { // the tables have no zones
		if slices.Contains(bound, i.Addr.WithZone("")) {
			addrs = append(addrs, i.Addr)
		}
	}
	return addrs
}

// socketAddress reads an address that the kernel has printed as 32-bit numbers.
func socketAddress(digits string) netip.Addr {
	words, _ := hex.DecodeString(digits) // anything else has the length of no address
	var b []byte
	for ; len(words) >= 4; words = words[4:] {
		b = binary.NativeEndian.AppendUint32(b, binary.BigEndian.Uint32(words))
	}
	addr, _ := netip.AddrFromSlice(b)
	return addr.Unmap()
}
