package daemon

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
)

// twin returns an array with a's disks, changed by a function, and another ID extension.
func (a *array) twin(change func(*target.Controller, *target.Service)) *array {
	controller := a.cfg.Controllers[0]
	service := controller.Services[0]
	service.IDExt++
	service.Disks = slices.Clone(service.Disks)
	change(&controller, &service)
	controller.Services = []target.Service{service}
	twin := *a
	twin.cfg.Controllers = []target.Controller{controller}
	return &twin
}

func (h *harness) loginAll(join bool, addresses ...string) ([]backend.Attachment, error) {
	targets, err := resolve.ParseTargets(addresses)
	check.NoError(h.t, err)
	how := backend.AttachOptions{Frontend: backend.Socket, Socket: h.socket, Join: join}
	attached, failures := h.client.Attach(h.context(), targets, resolve.Options{}, how)
	return attached, errors.Join(failures...)
}

// awaitWritesOnBothPaths writes to LUN 0 of the only session until two paths have carried that.
func (h *harness) awaitWritesOnBothPaths(a *array) {
	h.t.Helper()
	disk := h.connect(h.sessions()[0].Disks[0])
	defer disk.conn.Close()
	for deadline := time.Now().Add(waitLimit); ; {
		data := testbed.Random(512)
		disk.write(data)
		check.DeepEqual(h.t, a.contents()[:512], data)
		io := h.sessions()[0].Disks[0].IO
		if len(io) == 2 && io[0].Writes > 0 && io[1].Writes > 0 {
			return
		}
		check.That(h.t, time.Now().Before(deadline), "the paths have carried %+v", io)
	}
}

func TestJoinedServicesOutliveTheDaemon(t *testing.T) {
	h := newHarness(t)
	var log bytes.Buffer
	h.client.Log = &log
	a := h.newArray(2, target.Config{})
	other := h.addPort(a.twin(func(c *target.Controller, s *target.Service) {
		c.Profile.GUID++
		slices.Reverse(s.Disks)
	}))
	apart, err := h.loginAll(false, a.address, other)
	check.NoError(t, err)
	check.Equal(t, len(apart), 2)
	check.That(t, strings.Contains(log.String(), "log in again with --join"), "got the log %s", &log)
	_, err = h.loginAll(true, a.address, other)
	check.NoError(t, err)
	check.That(t, strings.Contains(log.String(), "each has a session already"), "got the log %s", &log)

	check.NoError(t, h.client.Logout(h.context(), apart[1].Name, false))
	joined, err := h.loginAll(true, other, a.address)
	check.NoError(t, err)
	check.That(t, len(joined) == 1 && len(joined[0].Disks) == 2, "got %+v", joined)
	check.DeepEqual(t, joined[0].Keys(), []string{apart[0].Key(), apart[1].Key()})
	h.awaitWritesOnBothPaths(a)

	h.stop()
	h.start()
	h.awaitWritesOnBothPaths(a)
	again := h.login(other, 1)
	check.That(t, again.Reused && again.Disks[0].WWID == a.disk(0).WWID(), "got %+v", again)
	check.Equal(t, len(h.sessions()), 1)
}

func TestJoinedServiceBringsItsOwnDisks(t *testing.T) {
	h := newHarness(t)
	a := h.newArray(2, target.Config{})
	h.login(h.addPort(a.twin(func(_ *target.Controller, s *target.Service) { s.Disks = s.Disks[:1] })))
	joined, err := h.loginAll(false, a.address, h.sessions()[0].Address)
	check.NoError(t, err)
	check.That(t, len(joined) == 1 && len(joined[0].Disks) == 2, "got %+v", joined)
	h.connect(joined[0].Disks[1]).read(512)
}

func TestAddressThatWasSilentBecomesAPath(t *testing.T) {
	h := newHarness(t)
	h.client.Settings = append(h.client.Settings, "mad.attempts=4")
	a := h.newArray(1, target.Config{})
	late, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(t, err)
	address := netip.AddrPortFrom(late, target.DefaultPort).String()
	attached, err := h.loginAll(false, address, a.address)
	check.ErrorHas(t, err, late.String())
	check.DeepEqual(t, attached[0].Awaited, []string{address})

	h.stop()
	h.start()
	h.serveAt(late, a)
	h.awaitWritesOnBothPaths(a)
	h.stop()
	check.That(t, !strings.Contains(h.record(attached[0].Name), "awaited"), "the record still awaits it")
}

// The first release made a session of each service, and clients have the names of its exports.
func TestJoinedServiceKeepsItsExportNames(t *testing.T) {
	h := newHarness(t)
	a := h.newArray(2, target.Config{})
	other := h.addPort(a.twin(func(_ *target.Controller, s *target.Service) { slices.Reverse(s.Disks) }))
	h.login(a.address)
	joined, err := h.loginAll(true, a.address, other)
	check.NoError(t, err)
	check.Equal(t, len(joined), 1)
	name, _ := joined[0].Paths[1].Names()
	writeToLUN0 := func() {
		disk, data := h.connect(backend.Disk{Export: name + "-1"}), testbed.Random(512)
		defer disk.conn.Close()
		disk.write(data)
		check.DeepEqual(t, a.contents()[:512], data)
	}
	writeToLUN0()
	h.stop()
	h.start()
	writeToLUN0()

	// Another initiator may see other disks there.
	h.client.Settings = append(h.client.Settings, "initiator_ext=7")
	second := h.login(other)
	check.Equal(t, second.Disks[1].Export, second.Key()+"-1")
}
