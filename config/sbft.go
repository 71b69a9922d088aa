package config

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// RootPathOfSBFT returns the root path that iPXE's boot firmware table describes, with the initiator ID that iPXE used.
// The IDs are in network order, as iPXE writes them, although the specification calls them little-endian.
func RootPathOfSBFT(b []byte) (string, error) {
	const headerLen = 42
	le := binary.LittleEndian
	if len(b) < headerLen || string(b[:4]) != "sBFT" {
		return "", errors.New("it is not an sBFT")
	}
	length := int64(le.Uint32(b[4:]))
	if length < headerLen || length > int64(len(b)) {
		return "", fmt.Errorf("it claims %d bytes, and has %d", length, len(b))
	}
	var sum byte
	for _, x := range b[:length] {
		sum += x
	}
	if sum != 0 {
		return "", errors.New("its checksum is wrong")
	}
	var tables [3][]byte
	for i, t := range []struct {
		name string
		size int64
	}{{"SCSI", 8}, {"SRP", 32}, {"InfiniBand", 42}} {
		offset := int64(le.Uint16(b[36+2*i:]))
		if offset < headerLen || offset+t.size > length {
			return "", fmt.Errorf("its %s subtable is missing or cut short", t.name)
		}
		tables[i] = b[offset:]
	}
	lun, ids, ib := tables[0], tables[1], tables[2]
	var pkey string
	if key := le.Uint16(ib[40:]); key&0x7fff != 0 {
		pkey = fmt.Sprintf("%04x", key)
	}
	path := fmt.Sprintf("%s%x:%x:%x:%x:%s:%x:%x-%x-%x-%x:%x:%x", rootPathScheme,
		ib[:16], ids[:8], ids[8:16], ib[16:32], pkey, ib[32:40],
		lun[:2], lun[2:4], lun[4:6], lun[6:8], ids[16:24], ids[24:32])
	return path, nil
}
