package nbd

import "encoding/binary"

var be = binary.BigEndian

// The NBD protocol's numbers, from its proto.md.
const (
	magicServer      = 0x4e42444d41474943
	magicOption      = 0x49484156454f5054
	magicOptionReply = 0x0003e889045565a9
	magicRequest     = 0x25609513
	magicReply       = 0x67446698

	handshakeFixed    = 1 << 0
	handshakeNoZeroes = 1 << 1

	infoExport    = 0
	infoName      = 1
	infoBlockSize = 3

	flagHasFlags  = 1 << 0
	flagReadOnly  = 1 << 1
	flagFlush     = 1 << 2
	flagFUA       = 1 << 3
	flagTrim      = 1 << 5
	flagZeroes    = 1 << 6
	flagMultiConn = 1 << 8

	commandFlagFUA    = 1 << 0
	commandFlagNoHole = 1 << 1

	requestLen = 28
	replyLen   = 16
	// maxPayload is the limit that the protocol lets every client assume.
	maxPayload = 32 << 20
	// maxOption fits the protocol's longest name, 4096 bytes, with its framing.
	maxOption = 8 << 10
)

type option uint32

const (
	optionExportName option = 1
	optionAbort      option = 2
	optionList       option = 3
	optionInfo       option = 6
	optionGo         option = 7
)

type optionReply uint32

const (
	replyAck         optionReply = 1
	replyServer      optionReply = 2
	replyInfo        optionReply = 3
	replyUnsupported optionReply = 1<<31 + 1
	replyInvalid     optionReply = 1<<31 + 3
	replyUnknown     optionReply = 1<<31 + 6
)

type command uint16

const (
	commandRead command = iota
	commandWrite
	commandDisconnect
	commandFlush
	commandTrim
	commandCache
	commandWriteZeroes
)

type errno uint32

const (
	errnoNone    errno = 0
	errnoPerm    errno = 1
	errnoIO      errno = 5
	errnoInvalid errno = 22
	errnoNoSpace errno = 28
)
