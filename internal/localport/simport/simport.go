// Package simport is a port on the simulated subnet of iblab: a datagram is a bare MAD
// between the abstract unix sockets @SUBNET:gsiLID. docs/testing.md describes the subnet.
package simport

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// SubnetVariable holds the subnet's name, in the environment that iblab gives its command.
const SubnetVariable = "IBSIM_SOCKNAME"

// SM is where iblab runs OpenSM.
var SM = mad.Addr{LID: 1}

// GID returns the GID that ibsim gives the adapter with a LID.
func GID(lid mad.LID) (gid mad.GID) {
	binary.BigEndian.PutUint16(gid[:], 0xfe80)
	binary.BigEndian.PutUint64(gid[8:], 0xfffff+2*uint64(lid))
	return gid
}

// Port implements [mad.Port].
type Port struct {
	conn   *net.UnixConn
	raw    syscall.RawConn
	prefix string
}

// Open binds a LID.
func Open(subnet string, lid mad.LID) (*Port, error) {
	p := &Port{prefix: "@" + subnet + ":gsi"}
	var err error
	p.conn, err = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: p.name(lid)})
	if err != nil {
		return nil, fmt.Errorf("bind LID %d: %w", lid, err)
	}
	_ = p.conn.SetWriteBuffer(4 << 20) // it holds what peers have yet to read; a smaller one only loses more
	p.raw, _ = p.conn.SyscallConn()    // that fails only without a socket
	return p, nil
}

func (p *Port) name(lid mad.LID) string { return p.prefix + strconv.Itoa(int(lid)) }

// Bound reports whether anything listens at a LID.
func (p *Port) Bound(ctx context.Context, lid mad.LID) bool {
	conn, err := new(net.Dialer).DialContext(ctx, "unixgram", p.name(lid))
	return err == nil && conn.Close() == nil
}

// Send never waits: as on a real link, an absent or full receiver means a silent loss.
func (p *Port) Send(to mad.Addr, b []byte, _ time.Duration) error {
	return p.raw.Control(func(fd uintptr) {
		_ = unix.Sendto(int(fd), b, unix.MSG_DONTWAIT, &unix.SockaddrUnix{Name: p.name(to.LID)})
	})
}

// Recv waits for a datagram from the subnet.
func (p *Port) Recv(b []byte) (int, mad.Addr, error) {
	for {
		n, from, err := p.conn.ReadFromUnix(b)
		if err != nil {
			return 0, mad.Addr{}, err
		}
		if from == nil {
			continue
		}
		if lid, err := strconv.ParseUint(strings.TrimPrefix(from.Name, p.prefix), 10, 16); err == nil {
			return n, mad.Addr{LID: mad.LID(lid), QPN: ib.GSIQPN, PKey: ib.DefaultPKey}, nil
		}
	}
}

// Close makes Recv return an error.
func (p *Port) Close() error { return p.conn.Close() }
