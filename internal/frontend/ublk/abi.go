package ublk

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file follows linux/ublk_cmd.h.

// Commands are numbered like ioctls, whose direction bits depend on the architecture.
const (
	ioRead      = unix.BLKGETSIZE64 & (7 << 29)
	ioReadWrite = 3 << 30
	onControl   = uint32(unsafe.Sizeof(ctrlCmd{}))<<16 | 'u'<<8
	onQueue     = uint32(unsafe.Sizeof(ioCmd{}))<<16 | 'u'<<8

	cmdGetDevInfo        = ioRead | onControl | 0x02
	cmdAddDev            = ioReadWrite | onControl | 0x04
	cmdDelDev            = ioReadWrite | onControl | 0x05
	cmdStartDev          = ioReadWrite | onControl | 0x06
	cmdStopDev           = ioReadWrite | onControl | 0x07
	cmdSetParams         = ioReadWrite | onControl | 0x08
	cmdStartUserRecovery = ioReadWrite | onControl | 0x10
	cmdEndUserRecovery   = ioReadWrite | onControl | 0x11
	cmdGetFeatures       = ioRead | onControl | 0x13
	cmdDelDevAsync       = ioRead | onControl | 0x14
	cmdUpdateSize        = ioReadWrite | onControl | 0x15

	ioFetchReq          = ioReadWrite | onQueue | 0x20
	ioCommitAndFetchReq = ioReadWrite | onQueue | 0x21
)

type features uint64

const (
	featureUserRecovery        features = 1 << 3
	featureUserRecoveryReissue features = 1 << 4
	featureIoctlEncode         features = 1 << 6
	featureUserCopy            features = 1 << 7
	featureUpdateSize          features = 1 << 10
)

// devID is the N of /dev/ublkbN and /dev/ublkcN.
type devID uint32

const (
	anyDev   = ^devID(0)
	noQueue  = ^uint16(0)
	sector   = 512
	maxDepth = 4096
)

type ctrlCmd struct {
	dev        devID
	queue, len uint16
	addr, data uint64
	_          uint64
}

type devState uint16

const (
	stateDead devState = iota
	stateLive
	stateQuiesced
)

type devInfo struct {
	queues, depth uint16
	state         devState
	_             uint16
	maxIOBytes    uint32
	dev           devID
	_             [2]uint32
	flags         features
	// serverFlags means nothing to the kernel.
	serverFlags uint64
	_           [3]uint64
}

const (
	paramBasic   = 1 << 0
	paramDiscard = 1 << 1

	attrReadOnly      = 1 << 0
	attrVolatileCache = 1 << 2
	attrFUA           = 1 << 3
)

type params struct {
	len, types uint32

	attrs                                               uint32
	logicalShift, physicalShift, ioOptShift, ioMinShift uint8
	maxSectors, _                                       uint32
	devSectors, _                                       uint64

	_, discardGranularity, maxDiscardSectors, maxZeroesSectors uint32
	maxDiscardSegments, _                                      uint16
}

// queueID names one of a device's queues.
type queueID uint16

// tag names one of a queue's requests.
type tag uint16

type ioCmd struct {
	queue  queueID
	tag    tag
	result int32
	_      uint64
}

type operation uint8

const (
	opRead operation = iota
	opWrite
	opFlush
	opDiscard
	_
	opWriteZeroes
)

const (
	flagFUA     = 1 << 13
	flagNoUnmap = 1 << 15
)

type ioDesc struct {
	opFlags, sectors uint32
	startSector, _   uint64
}

func (d ioDesc) op() operation { return operation(d.opFlags) }
func (d ioDesc) offset() int64 { return int64(d.startSector) * sector }
func (d ioDesc) length() int64 { return int64(d.sectors) * sector }

// dataOffset is where /dev/ublkcN shows the data of a request.
func (q queueID) dataOffset(t tag) int64 { return 0x8000_0000 + int64(q)<<41 + int64(t)<<25 }

// descsOffset is where it shows a queue's descriptors.
func (q queueID) descsOffset() int64 { return int64(q) * int64(descsSize(maxDepth)) }

// descsSize returns the size of that many descriptors, in whole pages.
func descsSize(depth int) int {
	page := os.Getpagesize()
	return (depth*int(unsafe.Sizeof(ioDesc{})) + page - 1) &^ (page - 1)
}
