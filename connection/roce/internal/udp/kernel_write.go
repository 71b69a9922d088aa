package udp

import (
	"encoding/binary"
	"net/netip"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

type sendScratch struct {
	headers [batchRuns]mmsghdr
	iovecs  [batchRuns]unix.Iovec
	sizes   [batchRuns]sizeMessage
	name    sockaddr

	send   func(fd uintptr) bool // bound once, so that Write does not allocate
	unsent []mmsghdr
	errno  syscall.Errno
}

func (w *sendScratch) sendAll(fd uintptr) (finished bool) {
	for len(w.unsent) > 0 {
		var n int
		if n, w.errno = mmsg(unix.SYS_SENDMMSG, fd, w.unsent); w.errno != 0 {
			return w.errno != unix.EAGAIN
		}
		w.unsent = w.unsent[n:]
	}
	return true
}

func (s *kernelSocket) Write(to netip.AddrPort, b *Batch) error {
	w := &b.sys
	if w.send == nil {
		w.send = w.sendAll
	}
	var zone uint32
	if local, ok := s.local.(*unix.SockaddrInet6); ok {
		zone = local.ZoneId
	}
	w.name.set(to, zone)
	for i, r := range b.runs {
		w.iovecs[i].Base = &b.buf[r.start]
		w.iovecs[i].SetLen(r.end - r.start)
		h := &w.headers[i].Msghdr
		*h = unix.Msghdr{Name: (*byte)(unsafe.Pointer(&w.name)), Namelen: unix.SizeofSockaddrInet6, Iov: &w.iovecs[i]}
		h.SetIovlen(1)
		if r.count > 1 {
			control := &w.sizes[i]
			control.Level, control.Type = unix.IPPROTO_UDP, unix.UDP_SEGMENT
			control.SetLen(unix.CmsgLen(2))
			binary.NativeEndian.PutUint16(control.data[:], uint16(r.size))
			h.Control = (*byte)(unsafe.Pointer(control))
			h.SetControllen(unix.CmsgSpace(2))
		}
	}
	w.unsent, w.errno = w.headers[:len(b.runs)], 0
	if err := s.raw.Write(w.send); err != nil || w.errno == 0 {
		return err
	}
	// A device without checksum offload refuses segments with EIO, and one with a small MTU with
	// EINVAL. Their ICRCs are wrong for single sends, so retransmission has to make up for them.
	if (w.errno == unix.EIO || w.errno == unix.EINVAL) && w.unsent[0].Control != nil {
		s.segments.Store(false)
	}
	return os.NewSyscallError("sendmmsg", w.errno)
}
