package daemon

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// waitLimit bounds every wait of a test. Only a failing test reaches it.
const waitLimit = time.Minute

// harness runs a daemon in the test's process, with embedded targets on loopback.
type harness struct {
	t      *testing.T
	root   string
	dir    rundir.Dir
	client client.Client
	// socket is where logins put their exports.
	socket string
	// stop stops the daemon and waits for it. It may be called twice.
	stop func()
	// followPeriod is that of the next daemon.
	followPeriod time.Duration
	// newDialer, if set, gives the next daemon verbs. The others are as in its Config.
	newDialer         func(netip.Addr, verbs.Config) localport.Dialer
	forRoot, onDemand bool
	// log has the events of all its daemons. Read it only after stop.
	log *bytes.Buffer
}

// newHarness starts a daemon that has no sessions.
func newHarness(t *testing.T) *harness {
	root, err := os.MkdirTemp("", "daemon") //nolint:usetesting // a test's name can make a socket's path too long
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, os.RemoveAll(root)) })

	h := &harness{t: t, root: root, dir: rundir.Dir(filepath.Join(root, "run")), socket: filepath.Join(root, "exports/s")}
	settings := []string{"recovery.packet_lifetime=1ms"}
	h.client = client.Client{Dir: h.dir, Settings: settings, Log: io.Discard, Supervised: true}
	check.NoError(t, os.Mkdir(filepath.Dir(h.socket), 0o700))
	h.log = new(bytes.Buffer)
	h.start()
	return h
}

// start starts the daemon, and returns when it listens.
func (h *harness) start() {
	log := zerolog.New(zerolog.SyncWriter(h.log))
	cfg := Config{Dir: h.dir, Env: localport.Env{Root: h.root, Log: log}, FollowPeriod: h.followPeriod}
	cfg.Env.NewDialer, cfg.ForRoot, cfg.OnDemand = h.newDialer, h.forRoot, h.onDemand
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- Run(ctx, cfg) }()
	h.stop = sync.OnceFunc(func() {
		cancel()
		check.NoError(h.t, <-result)
	})
	h.t.Cleanup(h.stop)
	check.NoError(h.t, h.client.Await(h.context()))
}

func (h *harness) context() context.Context {
	ctx, cancel := context.WithTimeout(h.t.Context(), waitLimit)
	h.t.Cleanup(cancel)
	return ctx
}

// array is an embedded target with one service entry.
type array struct {
	cfg target.Config
	// address is that of its first port, as HOST:PORT.
	address string
	// contents returns what LUN 0 stores.
	contents func() []byte
}

// newArray starts a target that has that many LUNs.
func (h *harness) newArray(luns int, cfg target.Config) *array {
	a := &array{cfg: cfg}
	service := target.Service{ID: 0x66, IDExt: 1}
	for lun := range luns {
		disk, contents := testbed.Disk(h.t, 64<<10, target.DiskOptions{BlockSize: 512})
		service.Disks = append(service.Disks, disk)
		if lun == 0 {
			a.contents = contents
		}
	}
	// Port IDs are claimed across the machine, so no two tests may share a GUID.
	profile := ib.IOControllerProfile{GUID: ib.GUID(rand.Uint64())}
	a.cfg.Controllers = []target.Controller{{Slot: 1, Profile: profile, Services: []target.Service{service}}}
	a.address = h.addPort(a)
	return a
}

// addPort serves an array on a further address, and returns that as HOST:PORT.
func (h *harness) addPort(a *array) string {
	addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(h.t, err)
	return h.serveAt(addr, a)
}

func (h *harness) serveAt(addr netip.Addr, a *array) string {
	endpoint, err := roce.Open(addr, roce.Config{})
	check.NoError(h.t, err)
	served := target.Serve(endpoint, a.cfg)
	h.t.Cleanup(func() {
		h.stop() // first, or the daemon would wait for the target to confirm its logout
		check.NoError(h.t, served.Close())
	})
	return netip.AddrPortFrom(addr, target.DefaultPort).String()
}

// tryLogin logs in to the LUNs at an address, or to all if none is given.
func (h *harness) tryLogin(address string, luns ...uint64) ([]backend.Attachment, []error) {
	parsed, err := config.ParseTarget(address)
	check.NoError(h.t, err)
	wish := backend.AttachOptions{Frontend: backend.Socket, Socket: h.socket}
	return h.client.Attach(h.context(), []config.Target{parsed}, resolve.Options{LUNs: luns}, wish)
}

// login is tryLogin for a login that must succeed in full.
func (h *harness) login(address string, luns ...uint64) backend.Attachment {
	h.t.Helper()
	attached, failures := h.tryLogin(address, luns...)
	check.That(h.t, len(attached) == 1 && len(failures) == 0, "got %d sessions and %v", len(attached), failures)
	return attached[0]
}

// sessions returns what status would show. It must show no failure.
func (h *harness) sessions() []backend.Attachment {
	h.t.Helper()
	attached, err := h.client.List(h.context())
	check.NoError(h.t, err)
	return attached
}

// record returns the text of a session's record.
func (h *harness) record(name string) string {
	h.t.Helper()
	text, err := os.ReadFile(h.dir.RecordFile(name))
	check.NoError(h.t, err)
	return string(text)
}

// nbdClient is a client of one export.
type nbdClient struct {
	t    *testing.T
	conn net.Conn
}

// Commands of the NBD protocol.
const (
	nbdRead  = 0
	nbdWrite = 1
)

// connect opens the export of a disk.
func (h *harness) connect(disk backend.Disk) nbdClient {
	h.t.Helper()
	conn, err := new(net.Dialer).DialContext(h.context(), "unix", h.socket)
	check.NoError(h.t, err)
	h.t.Cleanup(func() { _ = conn.Close() })
	check.NoError(h.t, conn.SetDeadline(time.Now().Add(waitLimit)))

	const greetingLen, exportInfoLen = 18, 10
	c := nbdClient{h.t, conn}
	c.receive(greetingLen)
	c.send([]byte("\x00\x00\x00\x03IHAVEOPT"), uint32(1), uint32(len(disk.Export)), []byte(disk.Export))
	c.receive(exportInfoLen)
	return c
}

func (c nbdClient) send(fields ...any) {
	c.t.Helper()
	for _, field := range fields {
		check.NoError(c.t, binary.Write(c.conn, binary.BigEndian, field))
	}
}

func (c nbdClient) receive(n int) []byte {
	c.t.Helper()
	b := make([]byte, n)
	_, err := io.ReadFull(c.conn, b)
	check.NoError(c.t, err)
	return b
}

// request sends the header of a command for the first bytes of the disk.
func (c nbdClient) request(command, length int) {
	c.t.Helper()
	const magic, cookie, offset = uint32(0x25609513), uint64(1), uint64(0)
	c.send(magic, uint32(command), cookie, offset, uint32(length))
}

func (c nbdClient) wantSuccess() {
	c.t.Helper()
	reply := c.receive(16)
	check.Equal(c.t, binary.BigEndian.Uint32(reply[4:]), 0)
}

// wantNoReply asserts that the daemon closes the connection without sending anything more.
func (c nbdClient) wantNoReply() {
	c.t.Helper()
	rest, err := io.ReadAll(c.conn)
	check.NoError(c.t, err)
	check.That(c.t, len(rest) == 0, "got the reply %x", rest)
}

func (c nbdClient) read(n int) []byte {
	c.t.Helper()
	c.request(nbdRead, n)
	c.wantSuccess()
	return c.receive(n)
}

func (c nbdClient) write(data []byte) {
	c.t.Helper()
	c.request(nbdWrite, len(data))
	c.send(data)
	c.wantSuccess()
}
