//go:build lab

package lab

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// The addresses around the slow port.
const (
	storageIP      = "192.0.2.9"
	embeddedTarget = storageIP + ":5555"
	portHosts      = 8
)

const jumboMTU = 9000

func portHost(i int) string { return fmt.Sprint("198.18.0.", 11+i) }

// namespace is a network namespace, named by the process that keeps it.
type namespace int

func newNamespace(t testing.TB) namespace {
	t.Helper()
	return namespace(serveUntilCleanup(t, "unshare", "--net", "sh", "-c", "echo; exec sleep infinity"))
}

// serveUntilCleanup starts a process, and returns its ID when it has printed a line.
func serveUntilCleanup(t testing.TB, name string, args ...string) int {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), name, args...)
	stdout, err := cmd.StdoutPipe()
	check.NoError(t, err)
	check.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	_, err = bufio.NewReader(stdout).ReadString('\n')
	check.NoError(t, err)
	return cmd.Process.Pid
}

// enter returns the arguments with which nsenter runs a command in ns.
func (ns namespace) enter(args ...string) []string {
	return append([]string{"-n", "-t", strconv.Itoa(int(ns))}, args...)
}

// do calls f in ns. The sockets that f opens stay there.
func (ns namespace) do(f func() error) error {
	file, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", ns))
	if err != nil {
		return err
	}
	defer file.Close()
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so the thread ends with the goroutine
		if err := unix.Setns(int(file.Fd()), unix.CLONE_NEWNET); err != nil {
			result <- err
			return
		}
		result <- f()
	}()
	return <-result
}

// slowPort is a router between eight hosts and the lab's network, which has Linux's target and the embedded one.
//
// A bridge would not do: a packet in its queue still belongs to its socket, and TCP would wait for it.
// The links carry single packets, so that the queue drops them one by one.
type slowPort struct{ hosts, storage namespace }

func newSlowPort(t testing.TB) slowPort {
	t.Helper()
	p := slowPort{newNamespace(t), newNamespace(t)}
	run(t, "sh", "-ec", fmt.Sprintf(`link="mtu 9000 gso_max_segs 1"
		ip link add to-hosts $link type veth peer name eth0 $link netns %[1]d
		ip link add to-storage $link type veth peer name eth0 $link netns %[2]d
		ip addr add 198.18.0.1/24 dev to-hosts
		ip link set to-hosts up
		ip link set to-storage master lab0 up
		echo 1 >/proc/sys/net/ipv4/ip_forward
		nsenter -n -t %[1]d sh -ec 'for i in $(seq 11 %[3]d); do ip addr add 198.18.0.$i/24 dev eth0; done
			ip link set eth0 up; ip route add default via 198.18.0.1'
		nsenter -n -t %[2]d sh -ec 'ip addr add %[4]s/24 dev eth0
			ip link set eth0 up; ip route add default via 192.0.2.1'
		head -c %[5]dM /dev/urandom >port.img`, p.hosts, p.storage, 10+portHosts, storageIP, benchMebibytes))
	t.Cleanup(func() { // the end of a namespace would remove them too late for the next test
		_ = exec.CommandContext(context.Background(), "sh", "-c", "ip link del to-hosts; ip link del to-storage").Run()
	})
	on(t, "target", "ip route replace 198.18.0.0/24 via 192.0.2.1")
	serveUntilCleanup(t, "nsenter", p.storage.enter(program, "target", "--listen", embeddedTarget, shared+"/port.img")...)
	return p
}

// limit slows the port down in the direction of the data. Its result ends that, and returns the share of the
// packets that the port has dropped.
func (slowPort) limit(t testing.TB, write bool, megabits int) (end func() (dropped float64)) {
	t.Helper()
	device := map[bool]string{true: "lab0", false: "to-hosts"}[write]
	run(t, "sh", "-ec", fmt.Sprintf("tc qdisc add dev %s root tbf rate %dmbit burst 32k limit 64k", device, megabits))
	return func() float64 {
		var queues []struct{ Packets, Drops float64 }
		check.NoError(t, json.Unmarshal([]byte(run(t, "tc", "-s", "-j", "qdisc", "show", "dev", device)), &queues))
		run(t, "tc", "qdisc", "del", "dev", device, "root")
		return queues[0].Drops / (queues[0].Drops + queues[0].Packets)
	}
}

// startTCP sends as much as it can in the direction of the data. Its result ends that, and returns the bytes received.
func (p slowPort) startTCP(t testing.TB, write bool, algorithm string, mtu int) (end func() (bytes int64)) {
	t.Helper()
	choose := func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) {
			const headers = 40
			err = errors.Join(unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, algorithm),
				unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, mtu-headers))
		})
		return cmp.Or(controlErr, err)
	}
	var listener net.Listener
	var sender net.Conn
	check.NoError(t, p.storage.do(func() (err error) {
		listener, err = (&net.ListenConfig{Control: choose}).Listen(t.Context(), "tcp", storageIP+":0")
		return err
	}))
	defer listener.Close()
	check.NoError(t, p.hosts.do(func() (err error) {
		sender, err = (&net.Dialer{Control: choose}).DialContext(t.Context(), "tcp", listener.Addr().String())
		return err
	}))
	receiver, err := listener.Accept()
	check.NoError(t, err)
	if !write {
		sender, receiver = receiver, sender
	}
	var copying sync.WaitGroup
	var received int64
	copying.Go(func() { _, _ = io.Copy(sender, rand.Reader) })
	copying.Go(func() { received, _ = io.Copy(io.Discard, receiver) })
	return func() int64 {
		check.NoError(t, errors.Join(receiver.Close(), sender.Close()))
		copying.Wait()
		return received
	}
}
