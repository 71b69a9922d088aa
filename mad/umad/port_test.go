package umad

import (
	"encoding/binary"
	"io"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// device records writes, and has the kernel's rule on a request that is pending.
type device struct {
	reads   [][]byte
	writes  [][]byte
	pending bool
}

func (d *device) Close() error { return nil }

func (d *device) Write(b []byte) (int, error) {
	if d.pending {
		return 0, unix.EINVAL
	}
	d.writes = append(d.writes, b)
	d.pending = binary.NativeEndian.Uint32(b[8:]) != 0
	return len(b), nil
}

func (d *device) Read(b []byte) (int, error) {
	if len(d.reads) == 0 {
		return 0, io.EOF
	}
	n := copy(b, d.reads[0])
	d.reads, d.pending = d.reads[1:], false
	return n, nil
}

func newPort() (*Port, *device) {
	d := new(device)
	return &Port{
		device: d, pkeys: []mad.PKey{0x8001, 0, 0x7fff, 0x0001}, agents: make(map[agentClass]uint32),
		pending:  make(pendingTable),
		register: func(c agentClass, _ []mad.Method) (uint32, error) { return uint32(c.class), nil },
	}, d
}

var (
	peer  = mad.Addr{LID: 0x0102, GID: mad.GID{0xfe, 0x80}, QPN: 1, PKey: 0xffff, SL: 3}
	query = (&ib.MAD{Class: ib.ClassDM, Version: 1, Method: ib.MethodGet, TID: 7}).Append(nil)
)

// The offsets are those of ib_user_mad.h.
func TestInfiniBandHeader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		check.That(t, headerLen == 64 && unsafe.Sizeof(registration{}) == 40, "the structures have the wrong size")
		p, d := newPort()
		check.NoError(t, p.Send(peer, query, time.Second))
		want := [64]byte{23: 1, 28: 1, 29: 2, 30: 3} // and no GRH
		binary.NativeEndian.PutUint32(want[0:], 6)
		binary.NativeEndian.PutUint32(want[8:], 1000)
		binary.NativeEndian.PutUint16(want[56:], 2) // we are only a limited member
		check.DeepEqual(t, d.writes[0], append(want[:], query...))

		d.reads = d.writes
		_, from, err := p.Recv(make([]byte, ib.MADLen))
		check.NoError(t, err)
		check.Equal(t, from, mad.Addr{LID: 0x0102, QPN: 1, PKey: 0x7fff, SL: 3})

		check.ErrorHas(t, p.Send(mad.Addr{LID: 1, PKey: 0x8002}, query, 0), "not in partition 8002")
		check.ErrorHas(t, p.Send(mad.Addr{PKey: 0xffff}, query, 0), "needs a LID")
	})
}

func TestRepeatWaitsForTheKernelsTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, d := newPort()
		check.NoError(t, p.Send(peer, query, 100*time.Millisecond))
		check.NoError(t, p.Send(peer, query, 400*time.Millisecond))
		check.Equal(t, len(d.writes), 1)

		time.Sleep(10 * time.Millisecond)
		timeout := (&header{Status: uint32(unix.ETIMEDOUT)}).packet(query[:ib.MADHeaderLen])
		timeout[headerLen+8] = 0x55 // the kernel's half of the TID
		for range 2 {
			d.reads = [][]byte{timeout}
			_, _, err := p.Recv(make([]byte, ib.MADLen))
			check.ErrorIs(t, err, io.EOF) // a timeout is no datagram
			check.That(t, len(d.writes) == 2 && binary.NativeEndian.Uint32(d.writes[1][8:]) == 390, "got %v", d.writes)
		}
		check.Equal(t, len(p.pending), 0)

		d.pending = true // now EINVAL has another cause
		check.ErrorIs(t, p.Send(peer, query, time.Second), unix.EINVAL)
	})
}

func TestARepeatMayOvertakeTheLastTimeout(t *testing.T) {
	p, d := newPort()
	timeOut := func(stillPending bool) {
		d.reads = [][]byte{(&header{Status: uint32(unix.ETIMEDOUT)}).packet(query[:ib.MADHeaderLen])}
		_, _, err := p.Recv(make([]byte, ib.MADLen))
		check.ErrorIs(t, err, io.EOF)
		d.pending = d.pending || stillPending
	}
	check.NoError(t, p.Send(peer, query, time.Second))
	d.pending = false // the kernel has given up, and its notice is unread
	check.NoError(t, p.Send(peer, query, time.Second))
	timeOut(true)
	check.NoError(t, p.Send(peer, query, time.Second))
	timeOut(false)
	timeOut(false)
	check.That(t, len(d.writes) == 3 && len(p.pending) == 0, "got %d writes, and %v", len(d.writes), p.pending)
}
