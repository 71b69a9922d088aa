package device

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/mdlayher/genetlink"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// From linux/nbd-netlink.h.
const (
	cmdConnect = 1 + iota
	cmdDisconnect
	cmdReconfigure
)

const (
	attrIndex = 1 + iota
	attrSize
	attrBlockSize
	attrTimeout
	attrServerFlags
	_
	attrSockets
	attrDeadTimeout
	_
	attrBackend

	socketItem, socketFD = 1, 1
)

// call sends a command to the kernel's NBD driver. For cmdConnect, it returns the new device's index.
func call(command uint8, encode func(*netlink.AttributeEncoder)) (index uint32, err error) {
	conn, err := genetlink.Dial(nil)
	if err != nil {
		return 0, fmt.Errorf("open a netlink socket: %w", err)
	}
	defer conn.Close()
	family, err := conn.GetFamily("nbd")
	if err != nil {
		return 0, fmt.Errorf("find the kernel's nbd: %w", err)
	}
	attributes := netlink.NewAttributeEncoder()
	encode(attributes)
	data, err := attributes.Encode()
	if err != nil {
		return 0, err
	}
	flags := netlink.Request
	if command != cmdConnect { // which has a reply of its own
		flags |= netlink.Acknowledge
	}
	message := genetlink.Message{Header: genetlink.Header{Command: command, Version: family.Version}, Data: data}
	replies, err := conn.Execute(message, family.ID, flags)
	if err != nil || command != cmdConnect {
		return 0, err
	}
	decoder, err := netlink.NewAttributeDecoder(replies[0].Data)
	for err == nil && decoder.Next() {
		if decoder.Type() == attrIndex {
			return decoder.Uint32(), decoder.Err()
		}
	}
	return 0, errors.Join(errors.New("the kernel has not named the device"), err)
}

// callWithSocket makes a pair of sockets, and passes one to the kernel with a command.
func callWithSocket(command uint8, encode func(*netlink.AttributeEncoder)) (conn net.Conn, index uint32, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, 0, os.NewSyscallError("socketpair", err)
	}
	ours := os.NewFile(uintptr(fds[0]), "nbd")
	defer ours.Close()
	defer unix.Close(fds[1])
	conn, err = net.FileConn(ours)
	if err != nil {
		return nil, 0, err
	}
	index, err = call(command, func(a *netlink.AttributeEncoder) {
		encode(a)
		a.Nested(attrSockets, func(a *netlink.AttributeEncoder) error {
			a.Nested(socketItem, func(a *netlink.AttributeEncoder) error {
				a.Uint32(socketFD, uint32(fds[1]))
				return nil
			})
			return nil
		})
	})
	if err != nil {
		return nil, 0, errors.Join(err, conn.Close())
	}
	return conn, index, nil
}
