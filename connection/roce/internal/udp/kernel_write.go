package udp

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

type sendScratch struct {
	headers [batchRuns]mmsghdr
	iovecs  [batchRuns]unix.Iovec
	sizes   [batchRuns]controlMessage
	name    sockaddr
}

func (s *kernelSender) Write(to netip.AddrPort, b *Batch) error {
	w := &b.sys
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
	for unsent, full := w.headers[:len(b.runs)], false; len(unsent) > 0; {
		n, err := s.mmsg(unix.SYS_SENDMMSG, unsent, full)
		if err != nil {
			// A device without checksum offload refuses segments with EIO, and one with a small MTU with
			// EINVAL. Their ICRCs are wrong for single sends, so retransmission has to make up for them.
			if (errors.Is(err, unix.EIO) || errors.Is(err, unix.EINVAL)) && unsent[0].Control != nil {
				s.segments.Store(false)
			}
			return os.NewSyscallError("sendmmsg", err)
		}
		unsent, full = unsent[n:], n == 0
	}
	return nil
}
