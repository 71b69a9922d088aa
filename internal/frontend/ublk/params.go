package ublk

import (
	"math"
	"math/bits"
	"os"
	"unsafe"
)

// maxStatedSize is the most that the kernel takes for a physical block or a preferred transfer.
const maxStatedSize = 256 << 20

// maxZeroes is our choice. It is a multiple of every block size.
const maxZeroes = 1 << 30

// shiftOf returns the logarithm of a size, or 0 for one that the driver cannot express.
func shiftOf(size int) uint8 {
	if size <= 0 || size > maxStatedSize || size&(size-1) != 0 {
		return 0
	}
	return uint8(bits.TrailingZeros(uint(size)))
}

// params describes the disk to the kernel. The driver has no place for the offset of the first physical block.
func (c *Config) params() params {
	limits := c.Disk.Limits()
	p := params{
		len: uint32(unsafe.Sizeof(params{})), types: paramBasic, attrs: attrVolatileCache | attrFUA,
		logicalShift: shiftOf(c.BlockSize),
		maxSectors:   uint32(max(c.MaxTransfer&-os.Getpagesize(), os.Getpagesize()) / sector),
		devSectors:   uint64(c.Size / sector),
	}
	p.physicalShift = max(shiftOf(limits.PhysicalBlockSize), p.logicalShift)
	p.ioMinShift = max(shiftOf(limits.MinimalTransfer), p.physicalShift)
	if optimal := shiftOf(limits.OptimalTransfer); optimal >= p.ioMinShift {
		p.ioOptShift = optimal
	}
	if c.ReadOnly {
		p.attrs |= attrReadOnly
		return p
	}
	if c.Discard {
		p.maxDiscardSectors, p.maxDiscardSegments = math.MaxUint32/sector, 1
	}
	if limits.WriteZeroes {
		p.maxZeroesSectors = maxZeroes / sector
	}
	if c.Discard || limits.WriteZeroes {
		p.types |= paramDiscard
		p.discardGranularity = uint32(c.BlockSize)
	}
	return p
}

// queues returns how many queues a new device gets, and their depth.
//
// It is one for each channel only from Linux 6.16, whose driver is the first that can resize. Linux 6.12 begins a
// takeover by releasing each queue's thread, and crashes on a queue that has none. A process leaves such a queue if it
// is killed when only some have started, and their threads cannot start as one.
func (c *Config) queues(have features, processors int) (queues, depth uint16) {
	channels, n := max(c.Channels, 1), 1
	if have&featureUpdateSize != 0 {
		n = min(channels, processors)
	}
	return uint16(n), uint16(min((c.Depth*channels+n-1)/n, maxDepth))
}
