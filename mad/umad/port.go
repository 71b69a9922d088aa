package umad

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/gidtable"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// Port is an open umad device. It cannot receive connection management, which the kernel keeps for itself.
type Port struct {
	device     io.ReadWriteCloser
	register   func(agentClass, []mad.Method) (uint32, error)
	roce, ipv4 bool
	gid        mad.GID
	gidSlot    uint8
	buf        [headerLen + ib.MADLen]byte // Recv's

	mu      sync.Mutex
	pkeys   []mad.PKey
	agents  map[agentClass]uint32
	pending pendingTable
	grh     grhNeed
}

type agentClass struct {
	class   mad.Class
	version uint8
}

// Open opens a port. On RoCE it sends from source, which must be one of [Info.Addresses], or an address that
// the port has only for RoCE v1. On InfiniBand source is ignored.
// Without the ib_umad module, the error is [ErrNoDevice].
func Open(info Info, source mad.GID) (*Port, error) {
	p := &Port{roce: info.RoCE, pkeys: info.PKeys, agents: make(map[agentClass]uint32), pending: make(pendingTable)}
	p.gid = info.GID
	path, err := info.node()
	if err == nil && info.RoCE {
		var entry gidtable.Entry
		entry, err = info.entryOf(source)
		p.gidSlot = entry.Slot
		p.ipv4 = entry.Type == gidtable.RoCEv2 && netip.AddrFrom16(source).Is4In6() // RoCE v1 has no IP header
	}
	if err != nil {
		return nil, err
	}
	// A blocking read would sleep through Close, and through the adapter's removal.
	file, err := os.OpenFile(path, os.O_RDWR|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	p.device = file
	p.register = func(c agentClass, methods []mad.Method) (agent uint32, err error) {
		closed := raw.Control(func(fd uintptr) { agent, err = register(fd, c, methods) })
		return agent, cmp.Or(closed, err)
	}
	return p, nil
}

// Claim makes the port receive unsolicited methods of a class. Each has one owner among
// all programs and the kernel, and the error for a second wraps [unix.EINVAL].
func (p *Port) Claim(class mad.Class, version uint8, methods ...mad.Method) error {
	if _, err := p.register(agentClass{class, version}, methods); err != nil {
		return fmt.Errorf("claim methods of class 0x%02x: %w", uint8(class), err)
	}
	return nil
}

// SetPKeys replaces the port's copy of [Info.PKeys], whose slots a subnet manager may rewrite.
func (p *Port) SetPKeys(table []mad.PKey) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pkeys = table
}

// Close makes Recv return an error.
func (p *Port) Close() error { return p.device.Close() }

// Send implements [mad.Port]. On RoCE the kernel first looks for the peer's MAC address. If it finds
// none, that holds up the whole Port for a second, so a wide query needs a Port for each peer.
func (p *Port) Send(to mad.Addr, b []byte, wait time.Duration) error {
	var m ib.MAD
	if err := m.Parse(b); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	h, err := p.addressLocked(to, agentClass{m.Class, m.Version})
	if err != nil {
		return err
	}
	if p.marks(m) && !m.IsResponse() && !m.RMPP().Active {
		b = bytes.Clone(b)
		wait = 0
		mark.Append(b[:ib.MADHeaderLen])
	}
	return p.routeLocked(h, to, m.Class, func(h header) error {
		if wait == 0 || m.IsResponse() {
			_, err := p.device.Write(h.packet(b))
			return err
		}
		r := request{header: h, datagram: b, deadline: time.Now().Add(wait)}
		return p.pending.send(p.device, requestID{m.Class, uint32(m.TID)}, r)
	})
}

// mark is an RMPP header for requests over IPv4. There the kernel matches no response to its request, and drops it
// unless it is an RMPP segment. Linux's target copies a request's header, so its responses then look like one.
var mark = ib.RMPPHeader{
	Version: ib.RMPPVersion, Type: ib.RMPPData, Active: true, First: true, Last: true, Segment: 1,
	Length: ib.RMPPPayloadLen,
}

func (p *Port) marks(m ib.MAD) bool {
	return m.Class == ib.ClassDM && p.ipv4
}

func (p *Port) addressLocked(to mad.Addr, c agentClass) (h header, err error) {
	agent, known := p.agents[c]
	if !known {
		agent, err = p.register(c, nil)
		if err != nil {
			return h, fmt.Errorf("register for class 0x%02x: %w", uint8(c.class), err)
		}
		p.agents[c] = agent
	}
	slot := slices.Index(p.pkeys, to.PKey)
	if slot < 0 { // the other kind of membership
		slot = slices.Index(p.pkeys, to.PKey^ib.FullMember)
	}
	h = header{Agent: agent, SL: to.SL, PKeyIndex: uint16(slot)}
	binary.BigEndian.PutUint32(h.QPN[:], uint32(to.QPN))
	switch {
	case slot < 0:
		return h, fmt.Errorf("the port is not in partition %04x", uint16(to.PKey))
	case p.roce:
		const hopLimit = 64
		h.GRH = 1
		h.GID = to.GID
		h.GIDIndex = p.gidSlot
		h.HopLimit = hopLimit
	case to.LID == 0:
		return h, errors.New("an InfiniBand address needs a LID")
	default:
		binary.BigEndian.PutUint16(h.LID[:], uint16(to.LID))
	}
	return h, nil
}

// Recv implements [mad.Port].
func (p *Port) Recv(b []byte) (int, mad.Addr, error) {
	for {
		n, err := p.device.Read(p.buf[:])
		if err != nil {
			return 0, mad.Addr{}, err
		}
		var h header
		if _, err := binary.Decode(p.buf[:n], binary.NativeEndian, &h); err != nil {
			return 0, mad.Addr{}, fmt.Errorf("umad header: %w", err)
		}
		var m ib.MAD
		_ = m.Parse(p.buf[headerLen:]) // a timeout holds only the common header of our request; the engine judges the rest
		id := requestID{m.Class, uint32(m.TID)}
		if h.Status != 0 {
			p.mu.Lock()
			p.pending.timedOut(p.device, id)
			p.mu.Unlock()
			continue
		}
		if p.marks(m) && m.IsResponse() && m.RMPP() == mark {
			clear(m.Data[:ib.RMPPHeaderLen])
		}
		return copy(b, p.buf[headerLen:n]), p.received(h, id, m.IsResponse()), nil
	}
}

// received returns the sender of a datagram.
func (p *Port) received(h header, id requestID, response bool) mad.Addr {
	from := mad.Addr{QPN: mad.QPN(binary.BigEndian.Uint32(h.QPN[:])), SL: h.SL}
	if p.roce {
		from.GID = h.GID
	} else {
		from.LID = mad.LID(binary.BigEndian.Uint16(h.LID[:]))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if int(h.PKeyIndex) < len(p.pkeys) {
		from.PKey = p.pkeys[h.PKeyIndex]
	}
	if response {
		delete(p.pending, id)
	}
	return from
}
