package udp

import (
	"encoding/binary"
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
	control [receiveSlots][2]controlMessage
	buf     []byte
}

func newReceiveScratch() *receiveScratch {
	r := &receiveScratch{buf: make([]byte, receiveSlots*slotBytes)}
	for i := range r.headers {
		r.iovecs[i].Base = &r.slot(i)[0]
		r.iovecs[i].SetLen(len(r.slot(i)))
		r.arm(i)
	}
	return r
}

func (r *receiveScratch) slot(i int) []byte { return r.buf[i*slotBytes+skew : (i+1)*slotBytes] }

// arm restores what the kernel overwrote in a slot's header.
func (r *receiveScratch) arm(i int) {
	h := &r.headers[i]
	h.Name = (*byte)(unsafe.Pointer(&r.names[i]))
	h.Namelen = unix.SizeofSockaddrInet6
	h.Iov = &r.iovecs[i]
	h.Control = (*byte)(unsafe.Pointer(&r.control[i]))
	h.SetIovlen(1)
	h.SetControllen(int(unsafe.Sizeof(r.control[i])))
}

// parseControl returns the segment size of a slot, or 0 if it holds one datagram, and its TOS.
func (r *receiveScratch) parseControl(i int) (size int, tos TOS) {
	for j := range int(r.headers[i].Controllen) / int(unsafe.Sizeof(controlMessage{})) {
		switch c := &r.control[i][j]; {
		case c.Level == unix.IPPROTO_UDP && c.Type == unix.UDP_GRO:
			size = int(binary.NativeEndian.Uint32(c.data[:]))
		case c.Level == unix.IPPROTO_IP && c.Type == unix.IP_TOS:
			tos = TOS(c.data[0])
		case c.Level == unix.IPPROTO_IPV6 && c.Type == unix.IPV6_TCLASS:
			tos = TOS(binary.NativeEndian.Uint32(c.data[:]))
		}
	}
	return size, tos
}

func (s *kernelSocket) Read(deliver Deliver) (more bool, err error) {
	r := s.receiver
	n, err := s.mmsg(unix.SYS_RECVMMSG, r.headers[:], false)
	for i := range n {
		from, data := r.names[i].get(), r.slot(i)[:r.headers[i].n]
		size, tos := r.parseControl(i)
		for size > 0 && len(data) > size {
			deliver(from, tos, data[:size])
			data = data[size:]
		}
		deliver(from, tos, data)
		r.arm(i)
	}
	return n == receiveSlots, os.NewSyscallError("recvmmsg", err)
}
