package udp

import (
	"encoding/binary"
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Each slot can hold a coalesced run. Only the pages that datagrams touch become resident.
const (
	receiveSlots = 32
	slotBytes    = 64 << 10
)

type receiveScratch struct {
	headers [receiveSlots]mmsghdr
	iovecs  [receiveSlots]unix.Iovec
	names   [receiveSlots]sockaddr
	sizes   [receiveSlots]sizeMessage
	buf     []byte
}

func newReceiveScratch() *receiveScratch {
	r := &receiveScratch{buf: make([]byte, receiveSlots*slotBytes)}
	for i := range r.headers {
		r.iovecs[i].Base = &r.buf[i*slotBytes]
		r.iovecs[i].SetLen(slotBytes)
		r.arm(i)
	}
	return r
}

// arm restores what the kernel overwrote in a slot's header.
func (r *receiveScratch) arm(i int) {
	h := &r.headers[i]
	h.Name = (*byte)(unsafe.Pointer(&r.names[i]))
	h.Namelen = unix.SizeofSockaddrInet6
	h.Iov = &r.iovecs[i]
	h.Control = (*byte)(unsafe.Pointer(&r.sizes[i]))
	h.SetIovlen(1)
	h.SetControllen(int(unsafe.Sizeof(r.sizes[i])))
}

func (s *kernelSocket) Read(deliver func(netip.AddrPort, []byte)) (more bool, err error) {
	r := s.receiver
	n, err := s.mmsg(unix.SYS_RECVMMSG, r.headers[:], false)
	for i := range n {
		h, control := &r.headers[i], &r.sizes[i]
		from, data := r.names[i].get(), r.buf[i*slotBytes:][:h.n]
		if h.Controllen > 0 && control.Level == unix.IPPROTO_UDP && control.Type == unix.UDP_GRO {
			size := int(binary.NativeEndian.Uint32(control.data[:]))
			for size > 0 && len(data) > size {
				deliver(from, data[:size])
				data = data[size:]
			}
		}
		deliver(from, data)
		r.arm(i)
	}
	return n == receiveSlots, os.NewSyscallError("recvmmsg", err)
}
