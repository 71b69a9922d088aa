//go:build lab

package bench_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func listenUDP(b *testing.B, options map[[2]int]int) *net.UDPConn {
	conn, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check.NoError(b, err)
	raw, err := conn.SyscallConn()
	check.NoError(b, err)
	check.NoError(b, raw.Control(func(fd uintptr) {
		for option, value := range options {
			check.NoError(b, unix.SetsockoptInt(int(fd), option[0], option[1], value))
		}
	}))
	return conn
}

// bareUDP returns the MiB/s that arrive intact from a sender with no flow control.
// The sender computes the checksums of one buffer and sends it, again and again.
func bareUDP(b *testing.B) float64 {
	const payload, datagram, segments = 4096, 4096 + crc32.Size, 15
	sender := listenUDP(b, map[[2]int]int{{unix.IPPROTO_UDP, unix.UDP_SEGMENT}: datagram})
	receiver := listenUDP(b, map[[2]int]int{
		{unix.IPPROTO_UDP, unix.UDP_GRO}:       1,
		{unix.SOL_SOCKET, unix.SO_RCVBUFFORCE}: 4 << 20,
	})
	var sending sync.WaitGroup
	defer sending.Wait()
	defer sender.Close()
	defer receiver.Close()
	sending.Go(func() {
		run := make([]byte, segments*datagram)
		for {
			for d := range slices.Chunk(run, datagram) {
				binary.LittleEndian.PutUint32(d[payload:], crc32.ChecksumIEEE(d[:payload]))
			}
			if _, err := sender.WriteTo(run, receiver.LocalAddr()); err != nil {
				return
			}
		}
	})
	check.NoError(b, receiver.SetReadDeadline(time.Now().Add(turn)))
	intact := 0
	run := make([]byte, 64<<10)
	for {
		n, err := receiver.Read(run)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return float64(intact) * payload / turn.Seconds() / (1 << 20)
		}
		if err != nil {
			b.Fatal(err)
		}
		for d := range slices.Chunk(run[:n], datagram) {
			if binary.LittleEndian.Uint32(d[payload:]) == crc32.ChecksumIEEE(d[:payload]) {
				intact++
			}
		}
	}
}

func BenchmarkPathAgainstBareUDP(b *testing.B) {
	program, disk := prepare(b)
	serve(b, program, "target", "--listen", "127.0.0.1", disk)
	row := table.Row{Work: "`bench`: " + large.String(), Peer: "bare UDP", Goal: 0.4}
	compare(b, row, large.rate(b, program, "127.0.0.1"), func() float64 { return bareUDP(b) })
}

// lossyLink serves a disk at 192.0.2.2, across a veth pair with MTU 1500. Its result measures a rate under loss.
// The pair carries single packets, and each is dropped on its own as it arrives: an egress hook would see them before
// they are segmented.
func lossyLink(b *testing.B, program, disk string) (withLoss func(percent int, rate func() float64) func() float64) {
	dir := b.TempDir()
	script := fmt.Sprintf(`ip link add far gso_max_segs 1 type veth peer name near gso_max_segs 1 netns %d
		ip addr add 192.0.2.2/24 dev far; ip link set far up; ip link set lo up
		nsenter -t %[1]d -n sh -c 'ip addr add 192.0.2.1/24 dev near; ip link set near up'
		echo $$ >"$2/pid"
		exec "$0" target --listen 192.0.2.2 "$1"`, os.Getpid())
	serve(b, "unshare", "--net", "sh", "-ec", script, program, disk, dir)
	ends := map[string]string{"near": fmt.Sprint(os.Getpid()), "far": sysfs.At(dir).Text("pid")}
	nft := func(end, script string) string { return output(b, "nsenter", "-t", ends[end], "-n", "nft", script) }
	return func(percent int, measure func() float64) func() float64 {
		return func() float64 {
			for end := range ends {
				nft(end, fmt.Sprintf(`table netdev loss { chain in { type filter hook ingress device %s priority 0;
					udp dport 4791 numgen random mod 100 < %d counter drop; }; }`, end, percent))
			}
			rate := measure()
			for end := range ends {
				rules := nft(end, "list table netdev loss")
				lostNone := strings.Contains(rules, "packets 0 ")
				check.That(b, lostNone == (percent == 0), "a loss of %d%% has come to this:\n%s", percent, rules)
				nft(end, "delete table netdev loss")
			}
			return rate
		}
	}
}

func BenchmarkPathUnderLoss(b *testing.B) {
	program, disk := prepare(b)
	withLoss, rate := lossyLink(b, program, disk), large.rate(b, program, "192.0.2.2")
	row := table.Row{Work: "`bench`: " + large.String() + " with 1% loss", Peer: "no loss", Goal: 0.25}
	compare(b, row, withLoss(1, rate), withLoss(0, rate))
}
