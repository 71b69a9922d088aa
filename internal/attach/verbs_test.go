package attach_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/doctor/identity"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/mad"
)

// The paths of a fakehost.Verbs by default: the local port, the target port's GUID, and the initiator ID.
var allPaths = []string{
	"mlx5_0:1 33 0/11", "mlx5_0:1 44 44/11", "mlx5_0:2 33 0/12", "mlx5_0:2 44 44/12",
}

type verbsHost struct {
	*fakehost.Verbs
	t *testing.T
}

func withVerbs(t *testing.T, test func(*testing.T, verbsHost)) {
	fakehost.RunVerbs(t, target.Config{}, func(t *testing.T, v *fakehost.Verbs) { test(t, verbsHost{v, t}) })
}

func (v verbsHost) host(set ...string) *attach.Host { return v.Host(v.t, set...) }

func (v verbsHost) parse(texts ...string) []config.Target {
	targets, err := resolve.ParseTargets(texts)
	check.NoError(v.t, err)
	return targets
}

// try logs in with sessions that recover and gain paths, as the library's do.
func (v verbsHost) try(set []string, targets ...string) ([]*user.Session, []error) {
	h := v.host(set...)
	sessions, failures := h.User.Login(v.t.Context(), v.parse(targets...), resolve.Options{}, user.RecoveryOptions{
		Recover: true, Persist: true,
		Recall: func(ctx context.Context, s *user.Session) {
			ports, err := h.Ports.Renewed()
			check.NoError(v.t, err)
			defer ports.Close()
			answered, paths := user.New(h.Config, ports, *h.Log()).Recall(ctx, s)
			s.AddPaths(paths)
			s.NoteAnswers(answered)
		},
	})
	for _, s := range sessions {
		v.t.Cleanup(func() { _ = s.Close() })
	}
	return sessions, failures
}

func (v verbsHost) open(set []string, targets ...string) *user.Session {
	v.t.Helper()
	sessions, failures := v.try(set, targets...)
	check.That(v.t, len(sessions) == 1 && len(failures) == 0, "got %d sessions and %v", len(sessions), failures)
	check.Equal(v.t, len(sessions[0].Disks), 1)
	return sessions[0]
}

func (v verbsHost) refused(kind errcode.Code, part string, set []string, targets ...string) {
	v.t.Helper()
	sessions, failures := v.try(set, targets...)
	check.That(v.t, len(sessions) == 0 && len(failures) > 0, "got %d sessions and %v", len(sessions), failures)
	fakehost.WantFailure(v.t, failures[0], kind, part)
}

// othersLogin has the kernel log in from the first local port, as another program would.
func (v verbsHost) othersLogin(line string) {
	path := filepath.Join(string(v.Tree), "sys/class/infiniband_srp/srp-mlx5_0-1/add_target")
	check.NoError(v.t, v.Store(v.t.Context(), path, line))
}

// runningPaths spells a session's paths as allPaths does, after it has had time to log in on them.
func runningPaths(s *user.Session) (paths []string) {
	time.Sleep(5 * time.Second) // in a bubble
	a := s.Attachment()
	for i, p := range a.Paths {
		if a.PathStates[i].State == backend.Running {
			port := mad.GID(p.Peer.As16()).GUID()
			paths = append(paths, fmt.Sprintf("%s %x %x/%x", p.LocalPort(), uint64(port), uint64(p.Ext), uint64(p.GUID)))
		}
	}
	return slices.Sorted(slices.Values(paths))
}

func refuseLogins(reason srp.RejectReason) target.Config {
	return target.Config{Screen: func(*srp.LoginReq) *connection.RejectError {
		return &connection.RejectError{Reason: ib.RejectConsumer, Private: (&srp.LoginRej{Reason: reason}).Append(nil)}
	}}
}

func TestTwoPortsAtEachEndAreOneSession(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		check.DeepEqual(t, runningPaths(v.open(nil, v.Controller())), allPaths)
	})
}

func TestStatedIDsNeedNoUmad(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		v.NoUmad = true
		v.refused(errcode.Failed, "states the IDs", nil, v.Controller())
		check.DeepEqual(t, runningPaths(v.open(nil, v.Stated(v.High), v.Stated(v.Low))), allPaths)
	})
}

func TestTwoSubnetsAreNoFailureWithoutUmad(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		v.NoUmad = true
		v.Cut(1, v.High, true)
		v.Cut(2, v.Low, true)
		s := v.open(nil, v.Stated(v.Low), v.Stated(v.High))
		check.DeepEqual(t, runningPaths(s), []string{"mlx5_0:1 33 0/11", "mlx5_0:2 44 0/12"})
		check.Equal(t, len(s.Attachment().Awaited), 0)
		v.WantLog(t, "a path may be missing")
	})
}

func TestBothBackendsHaveTheSameIDs(t *testing.T) {
	for _, set := range [][]string{nil, {"initiator_ext=target-guid"}, {"initiator_ext=reversed"}} {
		withVerbs(t, func(t *testing.T, v verbsHost) {
			names := func(f backend.Frontend) (all []string) {
				ids, failures := identity.For(t.Context(), v.host(set...), v.parse(v.Controller()), resolve.Options{}, f)
				check.That(t, len(ids) == 4 && len(failures) == 0, "got %v and %v", ids, failures)
				for _, id := range ids {
					check.Equal(t, id.Kernel, f == backend.Auto)
					all = append(all, fmt.Sprint(id.Port, id.Address, id.Initiator, id.Names))
				}
				return slices.Sorted(slices.Values(all))
			}
			check.DeepEqual(t, names(backend.Ublk), names(backend.Auto))
			check.Equal(t, v.Dials(), 0)
		})
	}
}

func TestOnlyAUserspaceSessionCanChooseItsGUID(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		set := []string{fakehost.OnePort, "initiator_guid=77"}
		ids, failures := identity.Local(v.host(set...), resolve.Options{}, backend.Ublk)
		check.That(t, len(ids) == 1 && len(failures) == 0, "got %v and %v", ids, failures)
		check.Equal(t, ids[0].Initiator.String(), "00000000000000000000000000000077")
		_, failures = identity.Local(v.host(set...), resolve.Options{}, backend.Auto)
		check.Equal(t, len(failures), 1)
		check.DeepEqual(t, runningPaths(v.open(set, v.Stated(v.Low))), []string{"mlx5_0:1 33 0/77"})
	})
}

func TestTheLowestPortThatAcceptsKeepsZero(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		v.ServeAt(v.Low.GID(), refuseLogins(srp.RejectInsufficientResources))
		sessions, failures := v.try([]string{fakehost.OnePort}, v.Controller())
		check.That(t, len(sessions) == 1 && len(failures) == 1, "got %d sessions and %v", len(sessions), failures)
		check.DeepEqual(t, runningPaths(sessions[0]), []string{"mlx5_0:1 44 0/11"})

		v.ServeAt(v.Low.GID(), target.Config{})
		time.Sleep(config.Default().Discovery.Rescan)
		check.DeepEqual(t, runningPaths(sessions[0]), []string{"mlx5_0:1 33 33/11", "mlx5_0:1 44 0/11"})
	})
}

func TestALocalPortJoinsWhenItComesUp(t *testing.T) {
	for _, stated := range []bool{false, true} {
		withVerbs(t, func(t *testing.T, v verbsHost) {
			targets := []string{v.Controller()}
			if stated {
				targets = []string{v.Stated(v.High), v.Stated(v.Low)}
			}
			v.SetPort(t, 2, "state 1: DOWN")
			s := v.open(nil, targets...)
			check.DeepEqual(t, runningPaths(s), allPaths[:2])
			check.Equal(t, len(s.Attachment().Awaited), 0)
			v.SetPort(t, 2)
			check.DeepEqual(t, runningPaths(s), allPaths)

			dials := v.Dials()
			time.Sleep(3 * config.Default().Discovery.Rescan)
			check.Equal(t, v.Dials(), dials)
		})
	}
}

func TestASilentTargetPortIsAwaited(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		cut := func(cut bool) {
			v.Cut(1, v.High, cut)
			v.Cut(2, v.High, cut)
		}
		cut(true)
		sessions, failures := v.try(nil, v.Stated(v.Low), v.Stated(v.High))
		check.That(t, len(sessions) == 1 && len(failures) == 2, "got %d sessions and %v", len(sessions), failures)
		check.DeepEqual(t, sessions[0].Attachment().Awaited, []string{v.High.GID().String()})
		cut(false)
		check.DeepEqual(t, runningPaths(sessions[0]), allPaths)
		check.Equal(t, len(sessions[0].Attachment().Awaited), 0)
	})
}

func TestAPathWhoseScanFailsIsNoSecondSession(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		var silenced atomic.Bool
		v.ServeAt(v.High.GID(), target.Config{
			Intercept: func(*target.Channel, []byte) bool { return silenced.CompareAndSwap(false, true) },
		})
		sessions, _ := v.try([]string{fakehost.OnePort}, v.Stated(v.Low), v.Stated(v.High))
		check.Equal(t, len(sessions), 1)
		check.DeepEqual(t, runningPaths(sessions[0]), allPaths[:2])
	})
}

func TestALowMemlockLimitGetsTheFigureForTheWholeLogin(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		const paths, channels = 4, 2
		need := paths * (channels + 1) * verbs.Config{MessageSize: 4148}.Pinned()
		v.Memlock = need - 1
		sessions, failures := v.try([]string{"channels=2"}, v.Controller())
		check.That(t, len(sessions) == 0 && len(failures) == 1, "got %d sessions and %v", len(sessions), failures)
		check.Equal(t, check.ErrorAs[*verbs.MemlockError](t, failures[0]).Need, need)
		fakehost.WantFailure(t, failures[0], errcode.Failed, "ulimit -l", "LimitMEMLOCK=", "verbs.memory")
		check.That(t, !errcode.Retryable(failures[0]), "it is retried")
		check.Equal(t, v.Dials(), 0)

		s := v.open([]string{"channels=2", "verbs.memory=1M"}, v.Controller())
		check.Equal(t, s.Disks[0].Info().MaxTransfer, 512<<10)
	})
}

func TestARefusalOnInfiniBandNamesTheACLs(t *testing.T) {
	fakehost.RunVerbs(t, refuseLogins(srp.RejectChannelLimit), func(t *testing.T, m *fakehost.Verbs) {
		v := verbsHost{m, t}
		v.refused(errcode.Refused, "named by its port GUID: 0000:0000:0000:0011", []string{fakehost.OnePort}, v.Stated(v.Low))
		v.Cut(1, v.Low, true)
		v.refused(errcode.TimedOut, "subnet manager", []string{fakehost.OnePort}, v.Stated(v.Low))
	})
}

func TestAKernelSessionWithUnknownIDsIsSpared(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		v.othersLogin(v.Stated(v.High))
		for _, ext := range []string{"auto", "none", "target-guid", "reversed"} {
			v.refused(errcode.InUse, "host0 may be logged in", []string{"initiator_ext=" + ext}, v.Controller())
		}
		check.Equal(t, len(runningPaths(v.open(nil, v.Stated(v.Low)))), 2)
		check.Equal(t, len(runningPaths(v.open([]string{"initiator_ext=7"}, v.Controller()))), 4)
	})
}

func TestNeitherBackendTakesTheOthersIDs(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		wantNoKernelLogin := func(part string) {
			attached, failures := v.Login(t, v.Controller(), resolve.Options{})
			check.That(t, len(attached) == 0 && len(failures) == 4, "got %v and %v", attached, failures)
			fakehost.WantFailure(t, failures[0], errcode.InUse, part)
			v.WantLines(t)
		}
		s := v.open(nil, v.Controller())
		wantNoKernelLogin("another srpinit")
		v.refused(errcode.InUse, "another srpinit", nil, v.Controller())

		check.NoError(t, s.Close())
		dir := v.record(s)
		wantNoKernelLogin("srp0")

		check.NoError(t, os.Remove(dir.RecordFile("srp0")))
		attached, _ := v.Login(t, v.Controller(), resolve.Options{})
		check.Equal(t, len(attached), 4)
		v.refused(errcode.InUse, "is logged in there", nil, v.Controller())
	})
}

func TestTheKernelTakesNoPathThatASessionLacks(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		v.open([]string{fakehost.OnePort}, v.Controller())
		attached, failures := v.Login(t, v.Controller(), resolve.Options{})
		check.That(t, len(attached) == 0 && len(failures) == 4, "got %v and %v", attached, failures)
		v.WantLines(t)
	})
}

func TestASessionFollowsNoOtherController(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		other := v.High
		other.IOC++
		sessions, _ := v.try(nil, v.Stated(v.Low), strings.ReplaceAll(v.Stated(other), v.Controller(), other.IOC.String()))
		check.Equal(t, len(sessions), 1)
		check.Equal(t, len(sessions[0].Nexus().Followed), 1)
		time.Sleep(config.Default().Discovery.Rescan) // for the login's own wait to end
		dials := v.Dials()
		time.Sleep(3 * config.Default().Discovery.Rescan)
		check.Equal(t, v.Dials(), dials)
	})
}

func TestPortsThatCannotBeJoinedGiveNoSecondDevice(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		// The second port has the disk under another number.
		v.Gap = 1
		v.ServeAt(v.High.GID(), target.Config{})
		sessions, failures := v.try(nil, v.Controller())
		check.That(t, len(sessions) == 1 && len(failures) == 2, "got %d sessions and %v", len(sessions), failures)
		fakehost.WantFailure(t, failures[0], errcode.Failed, "cannot be joined")
		check.DeepEqual(t, runningPaths(sessions[0]), []string{allPaths[0], allPaths[2]})
	})
}

// record leaves the record of a session whose daemon is dead.
func (v verbsHost) record(s *user.Session) rundir.Dir {
	v.RunDir = v.t.TempDir()
	dir := rundir.Dir(v.RunDir)
	check.NoError(v.t, dir.Create())
	check.NoError(v.t, dir.Save(&api.Record{
		Version: api.VerbsRecordVersion, Name: "srp0", Frontend: "socket", Nexus: convert.EncodeNexus(s.Nexus()),
	}))
	return dir
}

func TestAReconnectYieldsToAKernelSession(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		s := v.open(nil, v.Controller())
		v.othersLogin(v.Stated(v.Low))
		v.ServeAt(v.Low.GID(), target.Config{})
		check.DeepEqual(t, runningPaths(s), allPaths[1:])
		check.ErrorHas(t, errors.New(s.Attachment().PathStates[0].Reason), "host0 may be logged in")

		remove := filepath.Join(string(v.Tree), "sys/class/srp_remote_ports/port-0:1/delete")
		check.NoError(t, v.Store(t.Context(), remove, ""))
		check.DeepEqual(t, runningPaths(s), allPaths)
	})
}

func TestASessionOnAnAdapterGoesByItsPorts(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		v.record(v.open([]string{"via=mlx5_0:2"}, v.Controller()))
		h := v.host()
		all, err := h.Sessions(t.Context())
		check.NoError(t, err)
		check.DeepEqual(t, attach.PortsOf(all), []string{v.Low.GID().String(), v.High.GID().String(), "mlx5_0:2"})
		for _, name := range []string{v.Controller(), v.High.GUID.String(), "fe80::44", v.Stated(v.High)} {
			found, err := h.Find(t.Context(), all, name)
			check.That(t, err == nil && len(found) == 1, "%s finds %v: %v", name, found, err)
		}
		for via, want := range map[string]int{"mlx5_0:1": 0, "mlx5_0:2": 1} {
			shown, err := v.host("via=" + via).Sessions(t.Context())
			check.That(t, err == nil && len(shown) == want, "via %s shows %v: %v", via, shown, err)
		}
	})
}

func TestDoctorTriesEachPathThroughVerbs(t *testing.T) {
	withVerbs(t, func(t *testing.T, v verbsHost) {
		check.NoError(t, v.Put("", localport.VerbsClass+"/dev", "sys/class/infiniband_verbs/uverbs0/ibdev mlx5_0",
			"dev/infiniband/uverbs0"))
		examine := func(text string) doctor.Checkup {
			c := fakehost.CaseOf(t, "", text)
			c.Frontend = backend.Socket
			return doctor.Run(t.Context(), v.host(), doctor.Exam{Cases: []doctor.Case{c}})[0]
		}
		fakehost.WantLast(t, examine(v.Controller()), doctor.StepDevices, errcode.Failed, "rdma_cm", "container")

		check.NoError(t, v.Put("dev/infiniband", "rdma_cm"))
		s := v.open(nil, v.Controller())
		fakehost.WantSteps(t, examine(v.Controller()), "devices ok", "memlock ok", "windows ok", "mlx5_0:2 reaches")
		check.DeepEqual(t, runningPaths(s), allPaths)
		check.Equal(t, s.Attachment().Reconnects, 0)

		v.NoUmad = true
		v.Cut(2, v.Low, true)
		fakehost.WantSteps(t, examine(v.Stated(v.Low)), "SM skipped", "mlx5_0:2 does not reach", "login ok")
		v.othersLogin(v.Stated(v.Low))
		fakehost.WantLast(t, examine(v.Stated(v.Low)), doctor.StepLogin, errcode.InUse, "host0")
	})
}

func TestWithoutVerbsTheHintSaysHowToGetThem(t *testing.T) {
	withVerbs(t, func(_ *testing.T, v verbsHost) {
		set, hint := []string(nil), "srpinit-verbs"
		v.NewDialer = nil
		if verbs.Built {
			set, hint = []string{"verbs.enable=false"}, "verbs.enable"
		}
		v.refused(errcode.NotFound, hint, set, v.Controller())
		v.refused(errcode.BadInput, hint, set, v.Stated(v.Low))
		v.refused(errcode.BadInput, hint, append(set, fakehost.OnePort), v.Stated(v.Low))
	})
}

func TestTheTransportOnEthernet(t *testing.T) {
	const silent, answers = "192.0.2.2", "192.0.2.12"
	for name, c := range map[string]struct {
		port    func(ethernetHost)
		hosts   []string
		set     []string
		options resolve.Options
		want    bool
	}{
		"no adapter":       {port: func(ethernetHost) {}, hosts: []string{silent}},
		"RoCEv2":           {port: withRoCEv2, hosts: []string{answers}, want: true},
		"RoCEv2, disabled": {port: withRoCEv2, hosts: []string{answers}, set: []string{"verbs.enable=false"}},
		"RoCEv2, with a session over UDP": {
			port: withRoCEv2, hosts: []string{answers},
			options: resolve.Options{ByVerbs: map[netip.Addr]bool{netip.MustParseAddr(answers): false}},
		},
		"iWARP, silent":               {port: withIWARP, hosts: []string{silent}, want: true},
		"iWARP, silent, for auto":     {port: withIWARP, hosts: []string{silent}, options: resolve.Options{PreferUDP: true}},
		"iWARP, with RoCEv2":          {port: withIWARP, hosts: []string{answers}},
		"iWARP, one address has that": {port: withIWARP, hosts: []string{silent, answers}},
		"iWARP, chosen":               {port: withIWARP, hosts: []string{answers}, set: []string{"via=rdma0"}, want: true},
		"RoCE v1, silent":             {port: withRoCEv1, hosts: []string{silent}, want: true},
		"RoCE v1, with RoCEv2":        {port: withRoCEv1, hosts: []string{answers}},
	} {
		t.Run(name, func(t *testing.T) {
			onEthernet(t, func(t *testing.T, e ethernetHost) {
				c.port(e)
				e.NewDialer = func(netip.Addr, verbs.Config) localport.Dialer { return nil }
				e.Knock = func(_ context.Context, l localport.Link, _ mad.PKey) error {
					if l.Peer.String() == answers {
						return &connection.RejectError{Reason: ib.RejectInvalidServiceID}
					}
					return connection.ErrTimeout
				}
				var targets []config.Target
				for _, host := range c.hosts {
					target := e.target
					target.Host = host
					targets = append(targets, target)
				}
				for _, found := range e.Host(t, c.set...).Resolver.Resolve(t.Context(), targets, c.options, resolve.Userspace) {
					check.Equal(t, found.Link.Adapter != nil, c.want)
				}
			})
		})
	}
}

func TestATargetThatStartsOnRoCEv2IsPlannedAgain(t *testing.T) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		withIWARP(e)
		e.NewDialer = func(netip.Addr, verbs.Config) localport.Dialer { return nil }
		knocks := 0
		e.Knock = func(context.Context, localport.Link, mad.PKey) error {
			knocks++
			if knocks < 3 {
				return connection.ErrTimeout
			}
			return &connection.RejectError{Reason: ib.RejectInvalidServiceID}
		}
		b := e.Host(t).User
		planned, _ := b.PlanLogin(t.Context(), []config.Target{e.target}, resolve.Options{})
		check.Equal(t, planned[0].Paths[0].Adapter, "rdma0:1")
		check.That(t, !b.HasStartedOnRoCEv2(t.Context(), []error{user.ErrNoGUID}), "it knocks after a mistake")
		check.That(t, b.HasStartedOnRoCEv2(t.Context(), []error{connection.ErrTimeout}), "it misses the target")
	})
}

func withRoCEv1(e ethernetHost) { e.addRoCE("IB/RoCE v1") }
func withRoCEv2(e ethernetHost) { e.addRoCE("IB/RoCE v1", "RoCE v2") }

func withIWARP(e ethernetHost) {
	e.put("sys/class/net", "lo/address 52:54:00:00:00:03")
	e.addIWARP()
}

func TestIWARPHasTheKernelsID(t *testing.T) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		withIWARP(e)
		e.NewDialer = func(netip.Addr, verbs.Config) localport.Dialer { return nil }
		for _, f := range []backend.Frontend{backend.Kernel, backend.NBD} {
			ids, failures := identity.For(t.Context(), e.Host(t), []config.Target{e.target}, resolve.Options{}, f)
			check.That(t, len(ids) == 1 && len(failures) == 0, "got %v and %v", ids, failures)
			check.Equal(t, ids[0].Initiator.String(), "505400fffe0000030000000000000000")
		}
	})
}
