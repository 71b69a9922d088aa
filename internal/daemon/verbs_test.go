package daemon

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/mad"
)

// loopbackAdapter dials one address on loopback, whatever GID it is given.
type loopbackAdapter struct {
	cm   *connection.Manager
	peer netip.Addr
}

func (loopbackAdapter) Windows() bool { return false }

func (a loopbackAdapter) Dial(
	ctx context.Context, _ mad.Addr, service connection.ServiceID, private []byte,
) (*connection.Conn, []byte, error) {
	return a.cm.Dial(ctx, mad.Addr{GID: a.peer.As16()}, service, private)
}

// addAdapter restarts the daemon with verbs and an InfiniBand port. It returns the TARGET of a behind that port.
func (h *harness) addAdapter(a *array) string {
	port := ibsrp.Port{Device: "mlx5_0", Number: 1}
	check.NoError(h.t, fakesys.Tree(h.root).AddPort(port, 1, mad.GID{0xfe, 0x80, 15: 0x11}))
	local, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(h.t, err)
	endpoint, err := roce.Open(local, roce.Config{})
	check.NoError(h.t, err)
	h.t.Cleanup(func() {
		h.stop()
		check.NoError(h.t, endpoint.Close())
	})
	h.client.Settings = append(h.client.Settings, "verbs.memory=256k", "queue_depth=4")
	h.restartWith(func(netip.Addr, verbs.Config) localport.Dialer {
		return loopbackAdapter{endpoint.CM(), netip.MustParseAddrPort(a.address).Addr()}
	})
	return fmt.Sprintf("id_ext=1,ioc_guid=%v,dgid=fe80::33,service_id=66", a.cfg.Controllers[0].Profile.GUID)
}

func (h *harness) restartWith(newDialer func(netip.Addr, verbs.Config) localport.Dialer) {
	h.stop()
	h.newDialer = newDialer
	h.start()
}

func needStaticBuild(t *testing.T) {
	if verbs.Built {
		t.Skip("this build has verbs")
	}
}

func TestOnlyASessionOnAnAdapterHasTheNewRecordVersion(t *testing.T) {
	h := newHarness(t)
	a := h.newArray(1, target.Config{})
	onAdapter := h.addAdapter(a)
	mixed := h.login(a.address)
	check.That(t, strings.Contains(h.record(mixed.Name), `"version":1`), "got %s", h.record(mixed.Name))
	check.That(t, !h.dir.NeedsVerbs(), "a session over UDP needs verbs")

	attached, err := h.loginAll(false, a.address, onAdapter)
	check.That(t, err == nil && len(attached) == 1, "got %v: %v", attached, err)
	check.That(t, strings.Contains(h.record(mixed.Name), `"version":2`), "got %s", h.record(mixed.Name))
	check.That(t, h.dir.NeedsVerbs(), "a session on an adapter needs no verbs")

	h.restartWith(h.newDialer)
	after := h.awaitDisks("both paths", func(a backend.Attachment) bool { return pathStates(a) == "running running" })
	check.Equal(t, after.Paths[1].LocalPort(), "mlx5_0:1")
	check.DeepEqual(t, h.connect(after.Disks[0]).read(512), a.contents()[:512])
}

func TestADaemonWithoutVerbsLeavesTheirSessions(t *testing.T) {
	needStaticBuild(t)
	h := newHarness(t)
	a := h.newArray(1, target.Config{})
	name := h.login(h.addAdapter(a)).Name
	withVerbs := h.newDialer
	h.restartWith(nil)
	record := h.record(name)
	_, err := h.client.List(h.context())
	fakehost.WantFailure(t, err, errcode.Failed, "it uses an RDMA adapter", "srpinit-verbs daemon")
	check.Equal(t, h.record(name), record)

	// With a block device, no command tries the takeover again.
	h.stop()
	asDevice := strings.Replace(record, `:"socket"`, `:"nbd"`, 1)
	check.NoError(t, os.WriteFile(h.dir.RecordFile(name), []byte(asDevice), 0o600))
	h.start()
	fakehost.WantFailure(t, h.client.Logout(h.context(), name, true), errcode.Failed, "srpinit-verbs daemon")
	check.NoError(t, os.WriteFile(h.dir.RecordFile(name), []byte(record), 0o600))

	h.restartWith(withVerbs)
	check.DeepEqual(t, h.connect(h.sessions()[0].Disks[0]).read(512), a.contents()[:512])
}

func TestAClientWithVerbsBlamesADaemonWithout(t *testing.T) {
	needStaticBuild(t)
	h := newHarness(t)
	onAdapter := h.addAdapter(h.newArray(1, target.Config{}))
	host, err := attach.NewHost(config.Default(), attach.Env{
		Driver: (&fakesys.Kernel{Tree: fakesys.Tree(h.root)}).Driver(), Daemon: h.client, NewDialer: h.newDialer,
		Log: zerolog.Nop(),
	})
	check.NoError(t, err)
	defer host.Close()
	h.restartWith(nil)
	how := backend.AttachOptions{Frontend: backend.Socket, Socket: h.socket}
	_, failures := host.Attach(h.context(), fakehost.Parse(t, onAdapter), resolve.Options{}, how)
	check.Equal(t, len(failures), 1)
	fakehost.WantFailure(t, failures[0], errcode.BadInput, "cannot use an RDMA adapter",
		fmt.Sprint("process ", os.Getpid()))
}

func TestAnEmptyDaemonWithoutVerbsMakesWay(t *testing.T) {
	needStaticBuild(t)
	h := newHarness(t)
	onAdapter := h.addAdapter(h.newArray(1, target.Config{}))
	h.onDemand = true
	h.restartWith(nil)
	_, failures := h.tryLogin(onAdapter)
	check.Equal(t, len(failures), 1)
	fakehost.WantFailure(t, failures[0], errcode.BadInput, errcode.GetVerbs)
	check.That(t, !h.client.LacksVerbs(h.context()), "it still listens")
}

func TestTheDaemonOfARootNeverUsesVerbs(t *testing.T) {
	h := newHarness(t)
	h.forRoot = true
	_, failures := h.tryLogin(h.addAdapter(h.newArray(1, target.Config{})))
	check.Equal(t, len(failures), 1)
	fakehost.WantFailure(t, failures[0], errcode.BadInput, "run_dir=DIR")
}

func TestTheVerbsBuildIsFoundBesideTheProgramOrInPath(t *testing.T) {
	beside, inPath := t.TempDir(), t.TempDir()
	t.Setenv("PATH", inPath)
	install := func(dir, name string) string {
		check.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o700))
		return filepath.Join(dir, name)
	}
	self := install(beside, "srpinit")
	check.Equal(t, findVerbs(self), "")
	far := install(inPath, verbsProgram)
	check.Equal(t, findVerbs(self), far)
	near := install(beside, verbsProgram)
	check.Equal(t, findVerbs(self), near)
	check.Equal(t, findVerbs(near), "") // a static build of that name must not execute itself for ever
}
