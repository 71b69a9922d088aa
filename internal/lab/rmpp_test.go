//go:build lab

package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

var (
	host6   = netip.MustParseAddr("2001:db8::1")
	client6 = netip.MustParseAddr("2001:db8::3")
	target6 = mad.Addr{GID: netip.MustParseAddr("2001:db8::2").As16()}
)

// roles is what the test binary does in a guest.
var roles = map[string]func() error{
	"kernel-rmpp": kernelRMPP, "umad-rmpp": umadRMPP, "allocations": countAllocations, "scatter": readScattered,
	"map-many": mapManyLUNs, "unmap-many": unmapManyLUNs, "many-ublk": timeManyOnUblk, "many-kernel": timeManyInKernel,
}

func roleCommand(t testing.TB, role string) string {
	t.Helper()
	self, err := os.Executable()
	check.NoError(t, err)
	run(t, "cp", "--update", self, "lab.test")
	return fmt.Sprintf("LAB_ROLE=%s %s/lab.test", role, shared)
}

func startKernelRMPP(t *testing.T) {
	t.Helper()
	pid := on(t, "target", roleCommand(t, "kernel-rmpp")+` >/tmp/rmpp.log 2>&1 &
		until grep -q ready /tmp/rmpp.log; do kill -0 $!; sleep 0.1; done; echo $!`)
	t.Cleanup(func() {
		on(t, "target",
			fmt.Sprintf("kill %s; while [ -e /proc/%[1]s/fd/0 ]; do sleep 0.1; done; rm /tmp/rmpp.log", strings.TrimSpace(pid)))
	})
}

// exerciseRMPP receives, sends, and plays both parts of a double-sided transfer. It returns the retries.
func exerciseRMPP(e *mad.Engine, sizes ...int) (retries int, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	requests, verdicts := make(chan mad.Message, 1), make(chan uint32, 1)
	e.Handle(ib.ClassSA, echo, func(_ mad.Addr, m mad.Message) { requests <- m })
	e.Handle(ib.ClassSA, verdict, func(_ mad.Addr, m mad.Message) { verdicts <- m.Modifier })
	for _, n := range sizes {
		plain := mad.Message{
			Class: ib.ClassSA, Version: 2, Method: askForBytes, Modifier: uint32(n), Data: make([]byte, ib.SAHeaderLen),
		}
		long := plain
		long.Method = echo
		long.Data = append(long.Data, pattern(n)...)
		long.RMPP = true
		for _, request := range []mad.Message{plain, long} {
			r, err := e.Do(ctx, target6, request)
			retries += r.Retries
			if err != nil || !bytes.Equal(r.Reply.Data[ib.SAHeaderLen:], pattern(n)) {
				return 0, errors.Join(err, fmt.Errorf("method 0x%x with %d bytes: got %d", request.Method, n, len(r.Reply.Data)))
			}
		}
		plain.Method = askForRequest
		plain.TID = mad.TID(rand.Uint32())
		if err := e.Send(target6, plain); err != nil {
			return 0, err
		}
		for judged := false; !judged; {
			select {
			case m := <-requests:
				m.Method |= ib.MethodResponse
				r, err := e.Transfer(ctx, target6, m)
				retries += r.Retries
				if err != nil {
					return 0, fmt.Errorf("echo %d bytes: %w", n, err)
				}
			case size := <-verdicts:
				judged = int(size) == n
			case <-ctx.Done():
				return 0, fmt.Errorf("the kernel did not get its %d bytes back", n)
			}
		}
	}
	return retries, nil
}

var rmppSizes = []int{0, 1, 200, 201, 64 * 200, 100_000}

// Linux matches no ACK to its transfer over IPv4, so all of this is over IPv6.
func TestSmokeRMPP(t *testing.T) {
	startKernelRMPP(t)
	e, err := roce.Open(host6, roce.Config{})
	check.NoError(t, err)
	defer e.Close()
	_, err = exerciseRMPP(e.MAD(), rmppSizes...)
	check.NoError(t, err)
}

func TestRMPPUnderLoss(t *testing.T) {
	startKernelRMPP(t)
	e, err := roce.Open(host6, roce.Config{MAD: mad.Config{Attempts: 20}}) // Linux acknowledges only whole windows
	check.NoError(t, err)
	defer e.Close()
	const activeRMPP = opcode + "0x64 @th,432,8 & 1 == 1 "
	// Linux drops the segments of a response whose request has ended (since the fix of CVE-2026-68425). So it never
	// repeats its last ACK, and no sender can recover from the loss of that. These responses have 150 and 151 segments.
	lastACK := fmt.Sprintf("ip6 saddr 2001:db8::2 @th,248,8 %d @th,424,8 %d @th,448,32 >= 150 ", echo, ib.RMPPAck)
	lost := filter(t, activeRMPP+lastACK+"accept", activeRMPP+"numgen random mod 100 < 5 counter drop")
	retries, err := exerciseRMPP(e.MAD(), 30_000, 30_001)
	check.NoError(t, err)
	check.That(t, retries > 0 && lost()[0] > 0 && lost()[1] > 0, "%d retries after losing %v", retries, lost())
}

func TestRMPPThroughUmad(t *testing.T) {
	startKernelRMPP(t)
	startKernelRDMA(t)
	on(t, "client", roleCommand(t, "umad-rmpp"))
}

func umadRMPP() error {
	ports, err := umad.Ports("/")
	if err != nil {
		return err
	}
	port, err := umad.Open(ports[0], client6.As16())
	if err != nil {
		return err
	}
	e := mad.New(port, mad.Config{})
	defer e.Close()
	if err := port.Claim(ib.ClassSA, 2, echo, verdict); err != nil {
		return err
	}
	if err := port.Claim(ib.ClassSA, 2, echo); !errors.Is(err, unix.EINVAL) {
		return errors.Join(err, errors.New("a second claim must be refused"))
	}
	_, err = exerciseRMPP(e, rmppSizes...)
	return err
}
