//go:build lab

package lab

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// What the kernel's end does with each method.
const (
	askForRequest = 0x01 // it sends an echo request of Modifier bytes, and then a verdict
	verdict       = 0x03 // Modifier is the length of a right echo
	askForBytes   = 0x12 // it answers with Modifier bytes
	echo          = 0x14
)

func pattern(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(i % 251)
	}
	return b
}

// kernelRMPP leaves segments to the kernel, on a descriptor of its own making. It shares no code with srpinit.
func kernelRMPP() error {
	const umadLen, headers, registerAgent2 = 64, 56, 0xc0281b04
	host, wire := binary.NativeEndian, binary.BigEndian
	fd, err := unix.Open("/dev/infiniband/umad0", unix.O_RDWR, 0)
	if err != nil {
		return err
	}
	request := [40]byte{8: 3, 9: 2, 36: 1} // class, its version, and RMPP's
	host.PutUint32(request[4:], 1)
	host.PutUint64(request[16:], 1<<askForRequest|1<<askForBytes|1<<echo)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), registerAgent2, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		return errno
	}
	fmt.Println("ready")
	for buf := make([]byte, 1<<20); ; {
		n, err := unix.Read(fd, buf)
		if errors.Is(err, unix.EINTR) || err == nil && host.Uint32(buf[4:]) != 0 {
			continue
		} else if err != nil {
			return err
		}
		m := buf[umadLen:n]
		data := bytes.Clone(m[headers:])
		size := int(wire.Uint32(m[20:]))
		// The header that came is the address to answer. A repeated request's answer is refused as a duplicate.
		send := func(method, active byte, timeoutMS uint32, data []byte) {
			host.PutUint32(buf[8:], timeoutMS)
			host.PutUint32(buf[12:], 20)
			m[3] = method
			copy(m[24:36], []byte{1, 1, active, 11: 0})
			_, _ = unix.Write(fd, append(buf[:umadLen+headers], data...))
		}
		switch m[3] {
		case askForBytes:
			send(askForBytes|0x80, 1, 0, pattern(size))
		case echo:
			send(echo|0x80, 1, 0, data)
		case askForRequest:
			send(echo, 1, 60_000, pattern(size)) // the timeout covers the whole response
		case echo | 0x80:
			if bytes.Equal(data, pattern(size)) {
				m[15]++ // the kernel may still hold the request with this TID
				send(verdict, 0, 0, make([]byte, 200))
			}
		}
	}
}
