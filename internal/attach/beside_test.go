package attach_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// refusal is how a host with RoCEv2 answers a knock.
var refusal = &connection.RejectError{Reason: ib.RejectInvalidServiceID}

func (e ethernetHost) answerKnocks(answer error) {
	e.Knock = func(context.Context, localport.Link, mad.PKey) error { return answer }
}

// serveRoCEv1 makes the target answer the adapter's datagrams.
func (e ethernetHost) serveRoCEv1() {
	e.Serve(e.t, fakehost.Left)
	e.Neighbour = fakehost.Left.LID
}

func TestOnRoCEv1TheTargetChoosesTheBackend(t *testing.T) {
	for name, c := range map[string]struct {
		v1         bool
		v2         error
		usesKernel bool
	}{
		"only RoCE v1":            {true, connection.ErrTimeout, true},
		"only RoCEv2":             {false, refusal, false},
		"both":                    {true, refusal, false},
		"neither yet":             {false, connection.ErrTimeout, false},
		"the UDP port is another": {false, syscall.EADDRINUSE, true},
	} {
		onEthernet(t, func(t *testing.T, e ethernetHost) {
			e.addRoCE("IB/RoCE v1")
			e.answerKnocks(c.v2)
			if c.v1 {
				e.serveRoCEv1()
			}
			usesKernel, took := e.choose()
			check.That(t, usesKernel == c.usesKernel && took <= localport.KnockTime, "%s: got %v after %v", name,
				usesKernel, took)
			check.Equal(t, e.Host(t).UsesKernel(t.Context(), e.target, backend.Auto), c.usesKernel)
		})
	}
}

func TestOnIWARPATargetWithRoCEv2StaysInUserspace(t *testing.T) {
	onIWARP(t, func(t *testing.T, e ethernetHost) {
		e.answerKnocks(refusal)
		usesKernel, _ := e.choose()
		check.That(t, !usesKernel, "it has chosen the kernel")
		check.That(t, e.Host(t).UsesKernel(t.Context(), e.target, backend.Kernel), "the user's choice is not obeyed")
	})
}

func TestAKernelSessionKeepsItsServiceInTheKernel(t *testing.T) {
	onIWARP(t, func(t *testing.T, e ethernetHost) {
		_, failures := e.Login(t, overLo, resolve.Options{})
		check.NoError(t, errors.Join(failures...))
		e.answerKnocks(refusal)
		e.target.Host = "192.0.2.3"
		usesKernel, _ := e.choose()
		check.That(t, usesKernel, "it would attach the disks twice")
	})
}

func TestASilentAddressFollowsTheOthersOfItsService(t *testing.T) {
	onIWARP(t, func(t *testing.T, e ethernetHost) {
		e.Knock = func(_ context.Context, l localport.Link, _ mad.PKey) error {
			if l.Peer.String() == e.target.Host {
				return refusal
			}
			return connection.ErrTimeout
		}
		spare := e.target
		spare.Host = "192.0.2.3"
		stranger := spare
		stranger.IOCGUID++
		byKernel, byUser := e.Host(t).Divide(t.Context(), []config.Target{spare, stranger, e.target}, backend.Auto)
		check.DeepEqual(t, byKernel, []config.Target{stranger})
		check.DeepEqual(t, byUser, []config.Target{spare, e.target})
	})
}

func TestALoginTurnsToATargetThatStartsOnRoCEv2(t *testing.T) {
	for reason, turns := range map[string]bool{"0xffffff91": true, "0xffffff98": false} { // no listener, and a refusal
		onIWARP(t, func(t *testing.T, e ethernetHost) {
			e.Knock = func(context.Context, localport.Link, mad.PKey) error {
				if len(e.Lines()) > 0 {
					return refusal
				}
				return connection.ErrTimeout
			}
			e.Refuse = func(context.Context, string) ([]string, error) {
				return []string{
					"scsi host0:   REJ reason " + reason, "scsi host0: ib_srp: Connection 0/1 to 192.0.2.2 failed",
				}, unix.ECONNRESET
			}
			_, failures := e.Login(t, overLo, resolve.Options{})
			check.Equal(t, strings.Contains(failures[0].Error(), "the daemon"), turns) // which this machine lacks
		})
	}
}

func TestAKnockTellsAHostFromSilenceAndFreesThePort(t *testing.T) {
	array := fakehost.Serve(t, target.Config{}, 512)
	peer := netip.MustParseAddrPort(array.Address).Addr()
	local, err := roce.Source(peer)
	check.NoError(t, err)
	knocker, other := array.Host(t).Ports, array.Host(t).Ports
	check.Equal(t, errcode.Of(knocker.Knock(t.Context(), localport.Link{Local: local, Peer: peer}, 0)), errcode.Refused)

	// A listener that never answers shows when the knock has the port.
	silent, err := roce.Source(peer)
	check.NoError(t, err)
	listener, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(silent, ib.RoCEPort)))
	check.NoError(t, err)
	defer listener.Close()
	knocked := make(chan error, 1)
	go func() { knocked <- knocker.Knock(t.Context(), localport.Link{Local: local, Peer: silent}, 0) }()
	check.NoError(t, listener.SetDeadline(time.Now().Add(time.Minute)))
	_, err = listener.Read(make([]byte, 1))
	check.NoError(t, err)
	_, err = other.Endpoint(local)
	check.NoError(t, err)
	check.Equal(t, errcode.Of(<-knocked), errcode.TimedOut)
}

// offAdapter returns another address of the target, whose route has no adapter. Nothing is sent to it.
func (e ethernetHost) offAdapter() config.Target {
	t := e.target
	t.Host = "127.0.0.3"
	return t
}

// answerKnocksAt gives the target RoCEv2 at one address.
func (e ethernetHost) answerKnocksAt(host string) {
	e.Knock = func(_ context.Context, l localport.Link, _ mad.PKey) error {
		if l.Peer.String() == host {
			return refusal
		}
		return connection.ErrTimeout
	}
}

// wantAllIn checks that the targets have one backend, in either order.
func (e ethernetHost) wantAllIn(kernel bool, a, b config.Target) {
	e.t.Helper()
	for _, targets := range [][]config.Target{{a, b}, {b, a}} {
		h := e.Host(e.t)
		byKernel, byUser := h.Divide(e.t.Context(), targets, backend.Auto)
		check.That(e.t, kernel && len(byUser) == 0 || !kernel && len(byKernel) == 0, "kernel: %v, userspace: %v",
			byKernel, byUser)
	}
}

func TestOnRoCEv1ADeadAddressFollowsTheOneThatAnswers(t *testing.T) {
	for name, c := range map[string]struct{ v1, v2, kernel bool }{
		"only RoCE v1": {v1: true, kernel: true}, "only RoCEv2": {v2: true}, "both": {v1: true, v2: true}, "late": {},
	} {
		t.Run(name, func(t *testing.T) {
			onEthernet(t, func(_ *testing.T, e ethernetHost) {
				e.addRoCE("IB/RoCE v1")
				dead := e.target
				dead.Host = "192.0.2.3"
				e.Unplugged = netip.MustParseAddr(dead.Host)
				if c.v1 {
					e.serveRoCEv1()
				}
				if c.v2 {
					e.answerKnocksAt(e.target.Host)
				}
				e.wantAllIn(c.kernel, e.target, dead)
				e.wantAllIn(c.kernel, e.target, e.offAdapter())
			})
		})
	}
}

func TestOnIWARPAnAddressWithoutAnAdapterCountsOnlyIfItAnswers(t *testing.T) {
	onIWARP(t, func(t *testing.T, e ethernetHost) {
		other := e.offAdapter()
		e.answerKnocksAt(other.Host)
		e.wantAllIn(false, e.target, other)

		e.answerKnocks(connection.ErrTimeout)
		e.wantAllIn(true, e.target, other)
		attached, failures := e.Host(t).Attach(t.Context(), []config.Target{other, e.target}, resolve.Options{},
			backend.AttachOptions{Frontend: backend.Auto})
		check.That(t, len(attached) == 1 && len(failures) == 1, "got %v, %v", attached, failures)
		e.wantAllIn(true, e.target, other)
	})
}

func TestAPortThatIsDownTakesNoAddressToTheKernel(t *testing.T) {
	onEthernet(t, func(_ *testing.T, e ethernetHost) {
		e.addIWARP("state 1: DOWN")
		e.put("sys/class/net/lo", "address 52:54:00:00:00:03")
		e.wantAllIn(true, e.target, e.target)
		e.wantAllIn(false, e.target, e.offAdapter())
	})
}

func TestAllAddressesTurnToALateTargetOnRoCEv2(t *testing.T) {
	onIWARP(t, func(t *testing.T, e ethernetHost) {
		other := e.offAdapter()
		e.Knock = func(_ context.Context, l localport.Link, _ mad.PKey) error {
			if len(e.Lines()) > 0 && l.Peer.String() == other.Host {
				return refusal
			}
			return connection.ErrTimeout
		}
		e.Refuse = func(context.Context, string) ([]string, error) {
			return []string{
				"scsi host0:   REJ reason 0xffffff91", "scsi host0: ib_srp: Connection 0/1 to 192.0.2.2 failed",
			}, unix.ECONNRESET
		}
		_, failures := e.Host(t).Attach(t.Context(), []config.Target{e.target, other}, resolve.Options{},
			backend.AttachOptions{Frontend: backend.Auto})
		check.That(t, len(failures) > 0, "it has attached without a daemon")
		for _, err := range failures {
			check.That(t, strings.Contains(err.Error(), "the daemon"), "got %v", err) // which this machine lacks
		}
	})
}
