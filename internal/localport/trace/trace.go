// Package trace writes management datagrams to a capture file that Wireshark decodes.
package trace

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// The two headers of the pcap format are written here because gopacket's writer adds 4 MB to the binary.
type (
	fileHeader struct {
		magic                uint32
		major, minor         uint16
		_                    [2]uint32
		snapLength, linkType uint32
	}
	recordHeader struct{ seconds, nanoseconds, captured, length uint32 }
)

// File is a capture. A nil *File records nothing.
type File struct {
	mu   sync.Mutex
	file *os.File
	err  error // the first
}

// Create starts a capture, replacing any file at path.
func Create(path string) (*File, error) {
	const nanosecondMagic, linkERF = 0xa1b23c4d, 197 // Wireshark 4.0 does not know the link type of bare InfiniBand
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	f := &File{file: file}
	f.err = binary.Write(file, binary.LittleEndian, fileHeader{
		magic: nanosecondMagic, major: 2, minor: 4, snapLength: 65535, linkType: linkERF,
	})
	if f.err != nil {
		return nil, f.Close()
	}
	return f, nil
}

// Record adds all that passes an engine, whose port has the address local.
func (f *File) Record(mads *mad.Engine, local mad.Addr) {
	if f == nil {
		return
	}
	mads.SetTap(func(sent bool, peer mad.Addr, b []byte) {
		from, to := ib.Addr(peer), ib.Addr(local)
		to.QPN, to.PKey, to.SL = ib.GSIQPN, peer.PKey, peer.SL
		if sent {
			from, to = to, from
		}
		f.write(ib.AppendDatagramFrame(nil, from, to, b))
	})
}

// write is unbuffered, so that the capture is whole however the program ends.
func (f *File) write(frame []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.err != nil {
		return
	}
	const erfLen, erfInfiniBand, erfVaryingLength = 16, 21, 4
	now, n := time.Now(), erfLen+len(frame)
	// Its size is fixed.
	b, _ := binary.Append(nil, binary.LittleEndian,
		recordHeader{uint32(now.Unix()), uint32(now.Nanosecond()), uint32(n), uint32(n)})
	b = binary.LittleEndian.AppendUint64(b, uint64(now.Unix())<<32|uint64(now.Nanosecond())<<32/1e9)
	b = binary.BigEndian.AppendUint16(append(b, erfInfiniBand, erfVaryingLength), uint16(n))
	b = binary.BigEndian.AppendUint32(b, uint32(len(frame))) // no loss, and the length on the wire
	_, f.err = f.file.Write(append(b, frame...))
}

// Close returns an error if the capture is not whole.
func (f *File) Close() error {
	if f == nil {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	closeErr := f.file.Close()
	if err := cmp.Or(f.err, closeErr); err != nil {
		return fmt.Errorf("trace: %w", err)
	}
	return nil
}
