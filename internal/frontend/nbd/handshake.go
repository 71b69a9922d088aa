package nbd

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

// negotiate runs the fixed newstyle handshake. It returns nil if the client chose no export.
// It reads nothing beyond the handshake.
func negotiate(conn io.ReadWriter, exports []*Export) (*Export, error) {
	greeting := be.AppendUint64(nil, magicServer)
	greeting = be.AppendUint64(greeting, magicOption)
	greeting = be.AppendUint16(greeting, handshakeFixed|handshakeNoZeroes)
	if _, err := conn.Write(greeting); err != nil {
		return nil, err
	}
	var flags uint32
	if err := binary.Read(conn, be, &flags); err != nil {
		return nil, err
	}
	if flags&^(handshakeFixed|handshakeNoZeroes) != 0 {
		return nil, fmt.Errorf("unknown client flags 0x%x", flags)
	}
	for {
		opt, data, err := readOption(conn)
		if err != nil {
			return nil, err
		}
		var reply []byte
		var chosen *Export
		switch opt {
		case optionExportName:
			chosen, err = find(exports, string(data))
			if err != nil {
				return nil, err // this old option has no way to refuse
			}
			reply = chosen.appendSizeAndFlags(nil)
			if flags&handshakeNoZeroes == 0 {
				reply = append(reply, make([]byte, 124)...)
			}
		case optionAbort:
			_, _ = conn.Write(opt.reply(nil, replyAck, nil)) // the client need not wait for it
			return nil, nil
		case optionList:
			reply = list(exports)
		case optionInfo:
			reply, _ = describe(opt, exports, data)
		case optionGo:
			reply, chosen = describe(opt, exports, data)
		default:
			reply = opt.reply(nil, replyUnsupported, nil)
		}
		_, err = conn.Write(reply)
		if err != nil || chosen != nil {
			return chosen, err
		}
	}
}

func readOption(conn io.Reader) (option, []byte, error) {
	var header struct {
		Magic  uint64
		Option option
		Len    uint32
	}
	if err := binary.Read(conn, be, &header); err != nil {
		return 0, nil, err
	}
	if header.Magic != magicOption {
		return 0, nil, errors.New("bad option magic")
	}
	if header.Len > maxOption {
		return 0, nil, fmt.Errorf("an option has %d bytes, and the limit is %d", header.Len, maxOption)
	}
	data := make([]byte, header.Len)
	_, err := io.ReadFull(conn, data)
	return header.Option, data, err
}

// reply appends one reply to the option to b.
func (o option) reply(b []byte, kind optionReply, data []byte) []byte {
	b = be.AppendUint64(b, magicOptionReply)
	b = be.AppendUint32(b, uint32(o))
	b = be.AppendUint32(b, uint32(kind))
	b = be.AppendUint32(b, uint32(len(data)))
	return append(b, data...)
}

func find(exports []*Export, name string) (*Export, error) {
	var names []string
	for _, e := range exports {
		if slices.Contains(e.Names, name) || e.MoreNames != nil && slices.Contains(e.MoreNames(), name) {
			return e, nil
		}
		names = append(names, e.Names[0])
	}
	return nil, fmt.Errorf("no export is named %.64q; there are: %.1024s", name, strings.Join(names, ", "))
}

// list answers LIST with the first name of each export.
func list(exports []*Export) (reply []byte) {
	for _, e := range exports {
		entry := be.AppendUint32(nil, uint32(len(e.Names[0])))
		entry = append(entry, e.Names[0]...)
		reply = optionList.reply(reply, replyServer, entry)
	}
	return optionList.reply(reply, replyAck, nil)
}

// describe answers INFO or GO with all that we know, whatever was asked for.
func describe(opt option, exports []*Export, data []byte) (reply []byte, e *Export) {
	if len(data) < 6 || be.Uint32(data) > uint32(len(data)-6) {
		return opt.reply(nil, replyInvalid, nil), nil
	}
	e, err := find(exports, string(data[4:4+be.Uint32(data)]))
	if err != nil {
		return opt.reply(nil, replyUnknown, []byte(err.Error())), nil
	}
	// The least size is one byte, since a Disk takes partial blocks: an image of any length can be copied in.
	sizes := be.AppendUint16(nil, infoBlockSize)
	sizes = be.AppendUint32(sizes, 1)
	sizes = be.AppendUint32(sizes, uint32(e.preferredSize()))
	sizes = be.AppendUint32(sizes, maxPayload)
	reply = opt.reply(reply, replyInfo, e.appendSizeAndFlags(be.AppendUint16(nil, infoExport)))
	reply = opt.reply(reply, replyInfo, append(be.AppendUint16(nil, infoName), e.Names[0]...))
	reply = opt.reply(reply, replyInfo, sizes)
	return opt.reply(reply, replyAck, nil), e
}

// preferredSize returns the least request that is efficient. The protocol wants a power of two.
func (e *Export) preferredSize() int {
	limits := e.Disk.Limits()
	size := max(e.BlockSize, 4096)
	for _, stated := range []int{limits.PhysicalBlockSize, limits.MinimalTransfer} {
		if stated&(stated-1) == 0 && stated <= maxPayload {
			size = max(size, stated)
		}
	}
	return size
}

func (e *Export) appendSizeAndFlags(b []byte) []byte {
	flags := e.Flags()
	if !e.Writable() {
		flags = flags&^(flagTrim|flagZeroes) | flagReadOnly
	}
	return be.AppendUint16(be.AppendUint64(b, uint64(e.Len())), flags)
}

// Flags returns the transmission flags. They leave write protection out, as Linux's driver could never clear it.
func (e *Export) Flags() uint16 {
	flags := uint16(flagHasFlags | flagFlush | flagFUA | flagMultiConn)
	if e.ReadOnly {
		return flags | flagReadOnly
	}
	if e.Trim {
		flags |= flagTrim
	}
	if e.Disk.Limits().WriteZeroes {
		flags |= flagZeroes
	}
	return flags
}
