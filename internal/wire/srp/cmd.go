package srp

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Format is the code of a command's buffer descriptor.
type Format uint8

// The formats.
const (
	FormatNone Format = iota
	FormatDirect
	FormatIndirect
	FormatImmediate
)

const (
	cmdLen        = 48
	descriptorLen = 16
	indirectLen   = descriptorLen + 4

	attributeOrdered = 2

	// MinIULen fits a command with one direct descriptor.
	MinIULen = cmdLen + descriptorLen
	// MaxExtraCDB is the most that the length field can state.
	MaxExtraCDB = 252
	// MinImmediateOffset leaves room for the length of immediate data.
	MinImmediateOffset = cmdLen + 4
)

// Cmd is an SRP_CMD with data in at most one direction.
type Cmd struct {
	Tag Tag
	LUN scsi.LUN
	CDB scsi.CDB
	// ExtraCDB is what follows the first 16 bytes of a long CDB. Its length is a multiple of 4, up to [MaxExtraCDB].
	ExtraCDB []byte
	// Ordered makes it wait for all earlier tasks. Otherwise its attribute is SIMPLE.
	Ordered bool
	// Out says that the data goes to the target.
	Out    bool
	Format Format
	// Buffers holds one descriptor for FormatDirect, and the whole list for FormatIndirect.
	Buffers []ib.RETH
	// ImmediateLen bytes of data start at the offset agreed at login.
	ImmediateLen uint32
}

// Append encodes c without its immediate data. An indirect list goes into the IU, with no table.
func (c *Cmd) Append(b []byte) []byte {
	b, p := start(b, TypeCmd, c.Tag, cmdLen)
	shift, count := 0, 7
	if c.Out {
		shift, count = 4, 6
	}
	p[5] = byte(c.Format) << shift
	copy(p[20:], c.LUN[:])
	p[29] = wire.Bit(c.Ordered, attributeOrdered)
	p[31] = byte(len(c.ExtraCDB))
	copy(p[32:], c.CDB[:])
	if c.Format == FormatIndirect {
		p[count] = byte(len(c.Buffers))
	}
	b = append(b, c.ExtraCDB...)
	switch c.Format {
	case FormatDirect:
		b = appendDescriptor(b, c.Buffers[0])
	case FormatIndirect:
		b = appendDescriptor(b, ib.RETH{Len: uint32(len(c.Buffers) * descriptorLen)})
		b = be.AppendUint32(b, uint32(c.DataLen()))
		for _, d := range c.Buffers {
			b = appendDescriptor(b, d)
		}
	case FormatImmediate:
		b = be.AppendUint32(b, c.ImmediateLen)
	case FormatNone:
	}
	return b
}

// DataLen returns the size of the command's buffer.
func (c *Cmd) DataLen() int64 {
	n := int64(c.ImmediateLen)
	for _, d := range c.Buffers {
		n += int64(d.Len)
	}
	return n
}

// Parse decodes an SRP_CMD, reusing c.Buffers. ExtraCDB aliases b. It refuses
// a bidirectional command, and an indirect table that is not wholly in the IU.
func (c *Cmd) Parse(b []byte) error {
	tag, err := expect("SRP_CMD", b, TypeCmd, cmdLen)
	if err != nil {
		return err
	}
	out := Format(b[5] >> 4)
	in := Format(b[5] & 0xf)
	*c = Cmd{
		Tag: tag, LUN: scsi.LUN(b[20:]), CDB: scsi.CDB(b[32:]), Ordered: b[29]&7 == attributeOrdered, Out: out != 0,
		Format: out | in, Buffers: c.Buffers[:0],
	}
	if out != 0 && in != 0 || out > FormatImmediate || in > FormatIndirect {
		return fmt.Errorf("SRP_CMD with formats 0x%02x: %w", b[5], wire.ErrMalformed)
	}
	extra, rest, err := take("additional CDB", b[cmdLen:], uint32(b[31]&^3))
	if err != nil {
		return err
	}
	if len(extra) > 0 {
		c.ExtraCDB = extra
	}
	switch c.Format {
	case FormatDirect:
		return c.parseDescriptors(rest, 1)
	case FormatIndirect:
		if err := wire.Need("indirect descriptor", rest, indirectLen); err != nil {
			return err
		}
		count := int(b[7])
		if c.Out {
			count = int(b[6])
		}
		if table := be.Uint32(rest[12:]); table != uint32(count*descriptorLen) {
			return fmt.Errorf("%d descriptors of a %d-byte table: %w", count, table, wire.ErrMalformed)
		}
		return c.parseDescriptors(rest[indirectLen:], count)
	case FormatImmediate:
		if err := wire.Need("immediate descriptor", rest, 4); err != nil {
			return err
		}
		c.ImmediateLen = be.Uint32(rest)
	case FormatNone:
	}
	return nil
}

func (c *Cmd) parseDescriptors(b []byte, count int) error {
	if err := wire.Need("descriptors", b, count*descriptorLen); err != nil {
		return err
	}
	for i := range count {
		d := b[i*descriptorLen:]
		c.Buffers = append(c.Buffers, ib.RETH{Addr: be.Uint64(d), Key: ib.RKey(be.Uint32(d[8:])), Len: be.Uint32(d[12:])})
	}
	return nil
}

func appendDescriptor(b []byte, d ib.RETH) []byte {
	return be.AppendUint32(be.AppendUint32(be.AppendUint64(b, d.Addr), uint32(d.Key)), d.Len)
}
