package daemon

import (
	"cmp"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// drainPorts replaces the table of drains.
func (h *harness) drainPorts(ports ...string) {
	var table resolve.DrainTable
	for _, port := range ports {
		table = append(table, resolve.Drain{Port: port, Since: time.Now()})
	}
	drains := resolve.DrainsIn(string(h.dir))
	check.NoError(h.t, os.MkdirAll(string(drains), 0o700))
	check.NoError(h.t, drains.Write(table))
}

// examine runs doctor for one address, on a machine that has only the daemon's sessions.
func (h *harness) examine(address string) doctor.Checkup {
	cfg, err := config.Load(config.Sources{})
	check.NoError(h.t, err)
	machine := fakehost.Machine{Kernel: &fakesys.Kernel{Tree: fakesys.Tree(h.t.TempDir())}}
	host, err := attach.NewHost(cfg, attach.Env{Driver: machine.Driver(), Daemon: h.client})
	check.NoError(h.t, err)
	defer host.Close()
	c := fakehost.CaseOf(h.t, "", address)
	c.Frontend = backend.Socket
	return doctor.Run(h.context(), host, doctor.Exam{Cases: []doctor.Case{c}})[0]
}

func pathStates(a backend.Attachment) string {
	var states []string
	for _, p := range a.PathStates {
		states = append(states, p.State)
	}
	return strings.Join(states, " ")
}

func TestDrainOutlivesTheDaemon(t *testing.T) {
	h := newHarness(t)
	a := h.newArray(1, target.Config{})
	name := h.login(a.address).Name
	check.ErrorHas(t, h.client.CanDrain(h.context(), name, a.address), "no other path works")
	second := h.addPort(a)
	disk := h.connect(h.login(second).Disks[0])
	check.NoError(t, h.client.CanDrain(h.context(), name, a.address))

	h.drainPorts(a.address)
	moved, err := h.client.ApplyDrains(h.context(), name)
	check.NoError(t, err)
	check.Equal(t, pathStates(moved), "drained running")
	data := testbed.Random(512)
	disk.write(data)
	check.DeepEqual(t, a.contents()[:512], data)
	check.ErrorHas(t, h.client.CanDrain(h.context(), name, second), "its port is drained")
	steps := h.examine(a.address).Steps
	check.That(t, strings.Contains(steps[len(steps)-1].Detail, "is drained"), "doctor went on: %+v", steps)

	h.stop()
	h.start()
	resumed, err := h.client.Settle(h.context(), name)
	check.NoError(t, err)
	check.Equal(t, pathStates(resumed), "drained running")
	h.drainPorts()
	restored, err := h.client.ApplyDrains(h.context(), name)
	check.NoError(t, err)
	check.Equal(t, pathStates(restored), "running running")
}

func TestDoctorTriesASpareAddress(t *testing.T) {
	h := newHarness(t)
	a := h.newArray(1, target.Config{})
	spare := h.addPort(a)
	a.cfg.Screen = func(req *srp.LoginReq) *connection.RejectError {
		return target.Refusal(req, srp.RejectChannelLimit)
	}
	guarded := h.addPort(a)
	for _, address := range []string{a.address, spare, guarded} {
		h.login(address)
	}
	fakehost.WantSteps(t, h.examine(spare), spare+" admits it too")
	for _, step := range h.examine(spare).Steps {
		check.That(t, !strings.Contains(step.Detail, "it uses"), "doctor names one path as the one in use: %+v", step)
	}
	fakehost.WantLast(t, h.examine(guarded), doctor.StepLogin, errcode.Refused, "missing from the target's ACL")
	check.Equal(t, h.sessions()[0].Reconnects, 0)
}

// loginToPortGroups logs in to an array of two LUNs through two ALUA port groups. The second has only that many LUNs.
func (h *harness) loginToPortGroups(luns int) *array {
	a := h.newArray(2, target.Config{})
	for i, n := range []int{2, luns} {
		controller := a.cfg.Controllers[0]
		service := controller.Services[0]
		service.PortGroup, service.Disks = uint16(i+1), service.Disks[:n]
		controller.Services = []target.Service{service}
		port := *a
		port.cfg.Controllers = []target.Controller{controller}
		h.login(h.addPort(&port))
	}
	return a
}

// checkedDisk returns the condition of a LUN on each path, after a health check.
func (h *harness) checkedDisk(lun int) string {
	sessions, err := h.client.Checked(h.context())
	check.NoError(h.t, err)
	disk := sessions[0].Disks[lun]
	check.Equal(h.t, disk.Problem, "")
	var conditions []string
	for _, p := range disk.Paths {
		conditions = append(conditions, cmp.Or(string(p.Fault), string(p.Access)))
	}
	return strings.Join(conditions, " ")
}

func TestDiskShowsThePathThatLacksIt(t *testing.T) {
	h := newHarness(t)
	h.loginToPortGroups(1)
	check.Equal(t, h.checkedDisk(0), "optimized optimized")
	check.Equal(t, h.checkedDisk(1), "optimized gone")
}

func TestIdleDisksFollowTheirAccessStates(t *testing.T) {
	h := newHarness(t)
	a := h.loginToPortGroups(2)
	a.disk(0).SetAccess(1, scsi.AccessStandby)
	a.disk(1).SetAccess(2, scsi.AccessUnavailable)
	check.Equal(t, h.checkedDisk(0), "standby optimized")
	check.Equal(t, h.checkedDisk(1), "optimized unavailable")
	check.Equal(t, h.sessions()[0].Disks[0].Access, backend.AccessOptimized)
	check.ErrorHas(t, h.client.CanDrain(h.context(), "srp0", h.sessions()[0].Paths[1].Address), "LUN 0")
}
