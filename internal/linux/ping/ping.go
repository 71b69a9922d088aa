// Package ping tries a path with ICMP echoes, where a lost SCSI command could take a disk offline. It needs root.
package ping

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

var (
	// ErrLargePingLost says that a peer answers small pings, and no large one.
	ErrLargePingLost = errors.New("the target answers small pings, but none of that size")
	// ErrFragmented says that the peer's answer to a large ping was too large for its way back.
	ErrFragmented = errors.New("the target's answer to a ping of that size comes in fragments")
)

// Our choices.
const (
	pingAttempts = 3
	pingPatience = 400 * time.Millisecond
	smallPing    = 16
)

// roceOverhead is how much more than its payload a RoCE packet has, beyond an echo's 8 bytes of header.
// It has a UDP header, a BTH, a RETH and an ICRC.
const roceOverhead = 8 + 12 + 16 + 4 - 8

// Small sends small echo requests until one is answered, for about a second. Silence is [os.ErrDeadlineExceeded].
func Small(ctx context.Context, local, peer netip.Addr) error {
	p, err := openPinger(ctx, local, peer)
	if err != nil {
		return err
	}
	defer p.conn.Close()
	return p.ping(ctx, smallPing)
}

// FullSize sends a small echo request, and then one as large as a RoCE packet with that payload.
// Any error but [ErrLargePingLost] and [ErrFragmented] says nothing about the size of packets.
func FullSize(ctx context.Context, local, peer netip.Addr, payload int) error {
	p, err := openPinger(ctx, local, peer)
	if err != nil {
		return err
	}
	defer p.conn.Close()
	if err := p.ping(ctx, smallPing); err != nil {
		return fmt.Errorf("ping %v: %w", peer, err)
	}
	err = p.ping(ctx, payload+roceOverhead)
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, syscall.EMSGSIZE) {
		return ErrLargePingLost
	}
	return err
}

// pinger is a raw socket that neither fragments a request, nor hides that a reply was fragmented.
type pinger struct {
	conn           *net.IPConn
	request, reply icmp.Type
}

func openPinger(ctx context.Context, local, peer netip.Addr) (*pinger, error) {
	p := &pinger{request: ipv4.ICMPTypeEcho, reply: ipv4.ICMPTypeEchoReply}
	network, level := "ip4:1", unix.IPPROTO_IP
	options := map[int]int{unix.IP_MTU_DISCOVER: unix.IP_PMTUDISC_DO, unix.IP_RECVFRAGSIZE: 1}
	if peer.Is6() {
		p.request, p.reply = ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply
		network, level = "ip6:58", unix.IPPROTO_IPV6
		options = map[int]int{unix.IPV6_DONTFRAG: 1, unix.IPV6_RECVFRAGSIZE: 1}
	}
	dialer := net.Dialer{
		Control: func(_, _ string, raw syscall.RawConn) (err error) {
			controlErr := raw.Control(func(fd uintptr) {
				for option, value := range options {
					err = errors.Join(err, unix.SetsockoptInt(int(fd), level, option, value))
				}
			})
			return errors.Join(err, controlErr)
		},
	}
	conn, err := dialer.DialIP(ctx, network, local, peer)
	if err != nil {
		return nil, fmt.Errorf("open a socket for pings: %w", err)
	}
	p.conn = conn
	return p, nil
}

// ping repeats a request with that many bytes of data, until one is answered.
func (p *pinger) ping(ctx context.Context, size int) error {
	data := make([]byte, size)
	_, _ = rand.Read(data) // it never fails
	message := icmp.Message{Type: p.request, Body: &icmp.Echo{ID: os.Getpid(), Data: data}}
	request, err := message.Marshal(nil)
	if err != nil {
		return err
	}
	for range pingAttempts {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		_, err = p.conn.Write(request)
		if err == nil {
			err = p.awaitReply(data)
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	return err
}

func (p *pinger) awaitReply(data []byte) error {
	const ipv4HeaderMax, echoHeader = 60, 8
	if err := p.conn.SetReadDeadline(time.Now().Add(pingPatience)); err != nil {
		return err
	}
	packet := make([]byte, ipv4HeaderMax+echoHeader+len(data))
	control := make([]byte, unix.CmsgSpace(4))
	for {
		n, controlLen, _, _, err := p.conn.ReadMsgIP(packet, control)
		if err != nil {
			return err
		}
		start := n - len(data) - echoHeader // after the IP header, which only IPv4 passes up
		if start < 0 {
			continue
		}
		message, err := icmp.ParseMessage(p.reply.Protocol(), packet[start:n])
		if err != nil || message.Type != p.reply || !bytes.HasSuffix(packet[:n], data) {
			continue
		}
		if controlLen > 0 { // the size of its largest fragment
			return ErrFragmented
		}
		return nil
	}
}
