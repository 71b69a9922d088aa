// Package transporttest is one set of tests for every [connection.Dialer], and the peer that they talk to.
package transporttest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math/rand/v2"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// The peer's services. It echoes the private data on both.
var (
	accepting = connection.PortService(7471)
	refusing  = connection.PortService(7472)
	absent    = connection.PortService(7473)
)

// action is what a request asks of the peer.
type action uint8

const (
	// echo returns the message.
	echo action = iota
	// write fills the region with the pattern of Value, and then returns the request.
	write
	// read returns the request with the region's checksum in Value.
	read
	disconnect
)

// request starts each message.
type request struct {
	Action action
	Region connection.Region
	Value  uint32
}

const requestLen = 21

// appendTo and parseRequest allocate nothing.
func (r request) appendTo(b []byte) []byte {
	b = append(b, byte(r.Action))
	b = binary.BigEndian.AppendUint64(b, r.Region.Addr)
	for _, n := range [...]uint32{uint32(r.Region.Key), r.Region.Len, r.Value} {
		b = binary.BigEndian.AppendUint32(b, n)
	}
	return b
}

func parseRequest(b []byte) request {
	be := binary.BigEndian
	region := connection.Region{Addr: be.Uint64(b[1:]), Key: connection.RKey(be.Uint32(b[9:])), Len: be.Uint32(b[13:])}
	return request{action(b[0]), region, be.Uint32(b[17:])}
}

func pattern(seed, length uint32) []byte {
	var key [32]byte
	binary.BigEndian.PutUint32(key[:], seed)
	data := make([]byte, length)
	_, _ = rand.NewChaCha8(key).Read(data) // it never fails
	return data
}

// Serve makes m the peer of [Run], until m is closed.
func Serve(m *connection.Manager) {
	m.Listen(refusing, func(o *connection.Offer) {
		o.Reject(&connection.RejectError{Reason: ib.RejectConsumer, Private: o.Private})
	})
	m.Listen(accepting, func(o *connection.Offer) {
		conn, err := o.Accept(o.Private)
		if err != nil {
			return
		}
		conn.Receive(func(message []byte) {
			if err := obey(conn, message); err != nil {
				conn.Abort(err)
			}
		})
	})
}

// obey starts what a message asks for. A transfer that fails ends the connection by itself.
func obey(conn *connection.Conn, message []byte) error {
	if len(message) < requestLen {
		return conn.Send(message, nil)
	}
	switch r := parseRequest(message); r.Action {
	case write:
		if err := conn.Write(r.Region, pattern(r.Value, r.Region.Len), func(error) {}); err != nil {
			return err
		}
		return conn.Send(bytes.Clone(message), nil)
	case read:
		data := make([]byte, r.Region.Len)
		return conn.Read(r.Region, data, func(err error) {
			if err == nil {
				r.Value = crc32.ChecksumIEEE(data)
				_ = conn.Send(r.appendTo(nil), nil)
			}
		})
	case disconnect:
		return connection.ErrDisconnected
	case echo:
		return conn.Send(message, nil)
	}
	return errors.ErrUnsupported
}
