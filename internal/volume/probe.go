package volume

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf16"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// superblock says where a file system keeps its names.
type superblock struct {
	fsType, magic            string
	magicAt, uuidAt, labelAt int
	labelLen                 int
}

// The ext4 driver also mounts ext2 and ext3.
var superblocks = []superblock{
	{"xfs", "XFSB", 0, 32, 108, 12},
	{"btrfs", "_BHRfS_M", 0x10040, 0x10020, 0x1012b, 256},
	{"vfat", "FAT32   ", 82, 67, 71, 11},
	{"vfat", "FAT1", 54, 39, 43, 11},
	{"ext4", "\x53\xef", 0x438, 0x468, 0x478, 16},
}

// content is what a volume holds. It has a file system's type, or a layer's, or neither.
type content struct {
	fsType      string
	layer       layerType
	uuid, label string
}

// layerType is a kind of content that becomes further volumes.
type layerType int

const (
	container layerType = 1 + iota
	physicalVolume
)

// probe identifies the content of a volume, and returns zero for one that it does not know.
// u-root's prober reads no labels.
func probe(r io.ReaderAt) (content, error) {
	b := make([]byte, 0x11000)
	if _, err := r.ReadAt(b, 0); err != nil && !errors.Is(err, io.EOF) {
		return content{}, err
	}
	if bytes.HasPrefix(b, []byte("LUKS\xba\xbe")) {
		return probeContainer(b), nil
	}
	for _, s := range superblocks {
		if !bytes.HasPrefix(b[s.magicAt:], []byte(s.magic)) {
			continue
		}
		label := terminated(b[s.labelAt:][:s.labelLen])
		if s.fsType == "vfat" {
			serial := fmt.Sprintf("%08x", binary.LittleEndian.Uint32(b[s.uuidAt:]))
			return content{fsType: s.fsType, uuid: serial, label: strings.TrimRight(label, " ")}, nil
		}
		return content{fsType: s.fsType, uuid: fmt.Sprintf("%x", b[s.uuidAt:][:16]), label: label}, nil
	}
	return probePhysicalVolume(b), nil
}

func terminated(field []byte) string {
	text, _, _ := strings.Cut(string(field), "\x00")
	return text
}

var containerUUID = lazyregexp.New(`^[[:xdigit:]-]{36}$`)

// probeContainer reads a LUKS header. Both versions have the UUID as text in one place. Only the second has a label.
func probeContainer(header []byte) content {
	c := content{layer: container}
	if uuid := terminated(header[168:][:40]); containerUUID.MatchString(uuid) {
		c.uuid = uuid
	}
	if binary.BigEndian.Uint16(header[6:]) == 2 {
		c.label = terminated(header[24:][:48])
	}
	return c
}

// probePhysicalVolume reads LVM's label, which is in one of the first four sectors, and points to the UUID.
func probePhysicalVolume(b []byte) content {
	const size, idLen = 512, 32
	for sector := range slices.Chunk(b[:4*size], size) {
		at := binary.LittleEndian.Uint32(sector[20:])
		if string(sector[:8]) == "LABELONE" && string(sector[24:32]) == "LVM2 001" && at <= size-idLen {
			return content{layer: physicalVolume, uuid: string(sector[at:][:idLen])}
		}
	}
	return content{}
}

var errDamaged = errors.New("its first GPT header is damaged")

// probePartition returns the names of a partition that the kernel has found, and so has checked.
func probePartition(disk io.ReaderAt, blockSize, number int) (uuid, label string, err error) {
	const protective, types = 0xee, 446 + 4
	le, b := binary.LittleEndian, make([]byte, blockSize+92)
	if _, err := disk.ReadAt(b, 0); err != nil {
		return "", "", err
	}
	if !slices.Contains([]byte{b[types], b[types+16], b[types+32], b[types+48]}, protective) {
		return fmt.Sprintf("%08x%02x", le.Uint32(b[440:]), number), "", nil
	}
	header, entry := b[blockSize:], make([]byte, 128)
	if !bytes.HasPrefix(header, []byte("EFI PART")) {
		return "", "", errDamaged
	}
	table := int64(le.Uint64(header[72:])) * int64(blockSize)
	entrySize := int64(le.Uint32(header[84:]))
	if _, err := disk.ReadAt(entry, table+int64(number-1)*entrySize); err != nil {
		return "", "", err
	}
	var name []uint16
	for unit := range slices.Chunk(entry[56:], 2) {
		name = append(name, le.Uint16(unit))
	}
	label, _, _ = strings.Cut(string(utf16.Decode(name)), "\x00")
	id := entry[16:32]
	uuid = fmt.Sprintf("%08x%04x%04x%x", le.Uint32(id), le.Uint16(id[4:]), le.Uint16(id[6:]), id[8:])
	return uuid, label, nil
}

// sameID compares UUIDs and WWIDs however they are punctuated.
func sameID(a, b string) bool {
	plain := func(s string) string {
		return strings.Map(func(r rune) rune {
			if '0' <= r && r <= '9' || 'a' <= r && r <= 'z' {
				return r
			}
			return -1
		}, strings.TrimPrefix(strings.ToLower(s), "0x"))
	}
	return plain(a) != "" && plain(a) == plain(b)
}

// sameWWID reports whether written names wwid.
// It also takes a bare designator, and multipath's spelling, which has a digit for the type.
func sameWWID(written, wwid string) bool {
	kind, designator, _ := strings.Cut(wwid, ".")
	digit := map[string]string{"t10": "1", "eui": "2", "naa": "3"}[kind]
	return sameID(written, wwid) || sameID(written, designator) || sameID(written, digit+designator)
}
