package attach_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
)

var leftGID, rightGID = fakehost.Left.GID().String(), fakehost.Right.GID().String()

// multipathd shows paths in the states that a test gives them, and notes which it is told to delete.
type multipathd struct {
	socket string

	mu      sync.Mutex
	blocks  string // /sys/class/block
	states  map[string]string
	deleted []string
}

// startMultipathd must be called outside the bubble, whose clock would stand still for a listener.
func startMultipathd(t *testing.T) *multipathd {
	d := &multipathd{socket: filepath.Join(t.TempDir(), "s"), states: make(map[string]string)}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", d.socket)
	check.NoError(t, err)
	var server sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		server.Wait()
	})
	server.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			var size uint64
			_ = binary.Read(conn, binary.NativeEndian, &size)
			command, _ := io.ReadAll(io.LimitReader(conn, int64(size)))
			answer := d.answer(strings.TrimSuffix(string(command), "\x00")) + "\x00"
			_ = binary.Write(conn, binary.NativeEndian, uint64(len(answer)))
			_, _ = io.WriteString(conn, answer)
			_ = conn.Close()
		}
	})
	return d
}

func (d *multipathd) answer(command string) (answer string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if name, ok := strings.CutPrefix(command, "del path "); ok {
		d.deleted = append(d.deleted, "/dev/"+name)
		_ = os.Remove(d.blocks + "/dm-0/slaves/" + name)
		return "ok"
	}
	for name, state := range d.states {
		answer += name + "|" + state + "\n"
	}
	return answer
}

func (d *multipathd) set(device, state string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.states[filepath.Base(device)] = state
}

func (d *multipathd) wantDeleted(t *testing.T, devices ...string) {
	t.Helper()
	d.mu.Lock()
	defer d.mu.Unlock()
	check.DeepEqual(t, slices.Sorted(slices.Values(d.deleted)), slices.Sorted(slices.Values(devices)))
}

// fourPaths is a machine with a session from each of its two ports to each of a target's two.
type fourPaths struct {
	*fakehost.Machine
	t *testing.T
	*multipathd
}

func onFourPaths(t *testing.T, test func(*testing.T, fourPaths)) {
	d := startMultipathd(t)
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		d.mu.Lock()
		d.blocks = string(m.Tree) + "/sys/class/block"
		d.mu.Unlock()
		test(t, fourPaths{m, t, d})
	}, fakehost.Left, fakehost.Right)
}

func (f fourPaths) host(set ...string) *attach.Host {
	h := f.Host(f.t, set...)
	h.Drains = resolve.DrainsIn(string(f.Tree) + "/run/srpinit")
	h.Kernel.Drains = h.Drains
	return h
}

func (f fourPaths) login(o resolve.Options, set ...string) (failures []error) {
	targets := fakehost.Parse(f.t, fakehost.Controller)
	_, failures = f.host(set...).Attach(f.t.Context(), targets, o, backend.AttachOptions{})
	return failures
}

func (f fourPaths) sessions() []backend.Attachment {
	all, err := f.host().Sessions(f.t.Context())
	check.NoError(f.t, err)
	return all
}

// paths returns the ports, the initiator ID and the LUNs of each session.
func (f fourPaths) paths() (paths []string) {
	for _, a := range f.sessions() {
		line := a.Port + " " + a.Address + " " + a.Initiator
		for _, d := range a.Disks {
			line += fmt.Sprint(" ", d.Number)
		}
		paths = append(paths, line)
	}
	slices.Sort(paths)
	return paths
}

func (f fourPaths) devicesOn(port string) (devices []string) {
	for _, a := range f.sessions() {
		if a.Port == port || a.Address == port {
			devices = append(devices, a.Disks[0].Device)
		}
	}
	return devices
}

// mountMap logs in, joins the paths in the map mpathb, and mounts that.
func (f fourPaths) mountMap() {
	check.Equal(f.t, len(f.login(resolve.Options{})), 0)
	check.NoError(f.t, f.Put("sys/class/block/dm-0", "dm/uuid mpath-1", "dm/name mpathb", "dev 254:0"))
	for _, a := range f.sessions() {
		name := filepath.Base(a.Disks[0].Device)
		check.NoError(f.t, f.Put("sys/class/block", name+"/holders/dm-0", "dm-0/slaves/"+name))
		f.set(name, "active|ready")
	}
	check.NoError(f.t, f.Put("", "run/multipathd.pid", "proc/self/mountinfo 30 1 254:0 / /data rw - xfs /dev/dm-0 rw"))
	check.NoError(f.t, os.Symlink(f.socket, string(f.Tree)+"/run/multipathd.socket"))
}

func (f fourPaths) drain(port string) {
	f.t.Helper()
	_, failures := f.host().Drain(f.t.Context(), port, false)
	check.DeepEqual(f.t, failures, nil)
}

// wantRefusal checks that a drain fails, and changes nothing.
func (f fourPaths) wantRefusal(port string, code errcode.Code, parts ...string) {
	f.t.Helper()
	paths, drains := f.paths(), f.host().Drains.List()
	done, failures := f.host().Drain(f.t.Context(), port, false)
	check.That(f.t, len(failures) == 1 && done.Port == "", "the drain of %s gives %+v, %v", port, done, failures)
	fakehost.WantFailure(f.t, failures[0], code, parts...)
	check.DeepEqual(f.t, f.paths(), paths)
	check.DeepEqual(f.t, f.host().Drains.List(), drains)
}

func (f fourPaths) undrain(text string) (failures []error) {
	f.t.Helper()
	port, err := f.host().DrainNamed(f.t.Context(), text)
	check.That(f.t, port != "", "%s names no drain: %v", text, err)
	_, failures = f.host("login.backoff=1ms").Undrain(f.t.Context(), []string{port})
	return failures
}

func wantSkips(t *testing.T, failures []error, n int) {
	t.Helper()
	check.That(t, len(failures) == n, "got %v, want %d skips", failures, n)
	for _, err := range failures {
		check.That(t, errcode.SkipOf(err) == errcode.Drained, "%v is no skip", err)
	}
}

func TestDrainLeavesTheMapItsLastPath(t *testing.T) {
	onFourPaths(t, func(t *testing.T, f fourPaths) {
		f.mountMap()
		devices := f.devicesOn(leftGID)
		f.drain(leftGID)
		f.wantDeleted(t, devices...)
		f.drain(leftGID)
		f.wantRefusal(rightGID, errcode.InUse, "the multipath map mpathb has no other active path", "mounted on /data")

		f.drain("mlx5_0:1")
		last := f.sessions()
		check.That(t, len(last) == 1 && last[0].Port == "mlx5_0:2", "got %+v", last)
		fastIOFail := "sys/class/srp_remote_ports/port-" + strings.TrimPrefix(last[0].Name, "host") + ":1/fast_io_fail_tmo"
		check.Equal(t, f.Get(fastIOFail), "600")

		_, failures := f.host().Drain(t.Context(), rightGID, true)
		check.That(t, len(failures) == 0 && len(f.sessions()) == 0, "a forced drain gives %v", failures)
	})
}

func TestDrainNeedsAnotherPathThatWorksNow(t *testing.T) {
	eachPath := func(change func(f fourPaths, a backend.Attachment) error) func(fourPaths) {
		return func(f fourPaths) {
			for _, a := range f.sessions() {
				if a.Port == "mlx5_0:2" {
					check.NoError(f.t, change(f, a))
				}
			}
		}
	}
	inMultipathd := func(state string) func(fourPaths) {
		return eachPath(func(f fourPaths, a backend.Attachment) error {
			f.set(a.Disks[0].Device, state)
			return nil
		})
	}
	for reason, spoil := range map[string]func(fourPaths){
		"failed and faulty": inMultipathd("failed|faulty"),
		"it is on standby":  inMultipathd("active|ghost"),
		"is not active":     func(f fourPaths) { f.SetPort(f.t, 2, "state 1: DOWN") },
		"its session is blocked": eachPath(func(f fourPaths, a backend.Attachment) error {
			return f.Put("sys/class/srp_remote_ports/port-"+strings.TrimPrefix(a.Name, "host")+":1", "state blocked")
		}),
		"standby": eachPath(func(f fourPaths, a backend.Attachment) error {
			n := strings.TrimPrefix(a.Name, "host")
			return f.Put(fmt.Sprintf("sys/class/scsi_host/host%s/device/target%[1]s:0:0/%[1]s:0:0:1", n), "access_state standby")
		}),
	} {
		onFourPaths(t, func(_ *testing.T, f fourPaths) {
			f.mountMap()
			spoil(f)
			f.wantRefusal("mlx5_0:1", errcode.InUse, "no other active path", reason)
			f.wantDeleted(f.t)
			f.drain("mlx5_0:2") // the broken port itself can go
		})
	}
}

func TestDrainRefusesAUserBesideTheMap(t *testing.T) {
	onFourPaths(t, func(t *testing.T, f fourPaths) {
		f.mountMap()
		check.NoError(t, f.Put("proc/4194399", "comm fio", "fd/.keep"))
		check.NoError(t, os.Symlink(f.devicesOn(leftGID)[0], string(f.Tree)+"/proc/4194399/fd/3"))
		f.wantRefusal(leftGID, errcode.InUse, "not through a multipath map: it is open in process 4194399 (fio)")
		check.NoError(t, f.Put("proc/4194399", "comm exe", "cmdline ib_srp-login\x00"))
		f.drain(leftGID)
	})
	onFourPaths(t, func(t *testing.T, f fourPaths) {
		f.login(resolve.Options{})
		device := f.devicesOn(rightGID)[1]
		check.NoError(t, f.Put("proc", "swaps "+device+" partition"))
		f.wantRefusal(rightGID, errcode.InUse, device+" is mounted or held", "swap")
		check.NoError(t, f.Put("proc", "swaps"))
		f.FlushErrors = map[string]error{filepath.Base(device): unix.EIO}
		f.wantRefusal(rightGID, errcode.Failed, "cannot flush "+device)
	})
}

func TestDrainTakesEverySpellingOfAPort(t *testing.T) {
	onFourPaths(t, func(t *testing.T, f fourPaths) {
		f.login(resolve.Options{})
		for text, want := range map[string]string{
			" " + strings.ToUpper(leftGID): leftGID, "fe80::33": leftGID, "fe80:0000:0000:0000:0000:0000:0000:0044": rightGID,
			"0x0000000000000044": rightGID, "00:00:00:00:00:00:00:33": leftGID,
			"MLX5_0:2": "mlx5_0:2", "mlx5_0/1": "mlx5_0:1", "fe80::12": "mlx5_0:2", "0000000000000011": "mlx5_0:1",
		} {
			done, failures := f.host().Drain(t.Context(), text, false)
			check.That(t, done.Port == want && len(done.Ended) == 2, "%q drains %+v: %v", text, done, failures)
			check.Equal(t, len(f.undrain(text)), 0)
		}
		f.wantRefusal("mlx5_0", errcode.BadInput, "several ports", "mlx5_0:1, mlx5_0:2")
		f.wantRefusal(fakehost.Controller, errcode.BadInput, "names a controller")
		for _, unknown := range []string{"", "33", "fe80::55", "mlx5_0:3", "host0", "/dev/sda", "../x"} {
			f.wantRefusal(unknown, errcode.NotFound, "no path has the port", "The ports are "+leftGID)
		}
	})
}

func TestDrainedPathsKeepTheirIDsAndOptions(t *testing.T) {
	onFourPaths(t, func(t *testing.T, f fourPaths) {
		f.Map(2, fakesys.DefaultUnit)
		f.login(resolve.Options{LUNs: []uint64{1}}, "kernel.queue_size=17")
		before, lines := f.paths(), slices.Sorted(slices.Values(f.Lines()))
		f.drain(leftGID)
		beside := f.paths()
		wantSkips(t, f.login(resolve.Options{LUNs: []uint64{1}}), 2)
		check.DeepEqual(t, f.paths(), beside)

		// The lowest port keeps the extension 0, even when the others log in afresh.
		_, failures := f.host().Logout(t.Context(), f.sessions(), false)
		check.Equal(t, len(failures), 0)
		check.Equal(t, len(f.host().Drains.List()[0].Paths), 0)
		wantSkips(t, f.login(resolve.Options{LUNs: []uint64{1}}, "kernel.queue_size=17"), 2)
		check.DeepEqual(t, f.paths(), beside)

		check.Equal(t, len(f.undrain(leftGID)), 0)
		check.DeepEqual(t, f.paths(), before)
		check.DeepEqual(t, slices.Compact(slices.Sorted(slices.Values(f.Lines()))), lines)
		table, err := f.host().Drains.Read()
		check.That(t, err == nil && len(table) == 0, "the table has %v, %v", table, err)
	})
}

func TestAPathOnTwoDrainedPortsWaitsForBoth(t *testing.T) {
	onFourPaths(t, func(t *testing.T, f fourPaths) {
		f.login(resolve.Options{})
		before := f.paths()
		f.drain(leftGID)
		f.drain("mlx5_0:1")
		wantSkips(t, f.undrain(leftGID), 1)
		check.Equal(t, len(f.paths()), 2)
		check.Equal(t, len(f.undrain("mlx5_0:1")), 0)
		check.DeepEqual(t, f.paths(), before)
	})
}

func TestALoginThatComesTooEarlyCanBeRepeated(t *testing.T) {
	onFourPaths(t, func(t *testing.T, f fourPaths) {
		f.login(resolve.Options{})
		before := f.paths()
		f.drain(rightGID)
		refuse(f.Machine, notInACL)
		failures := f.undrain(rightGID)
		check.Equal(t, len(failures), 2)
		fakehost.WantFailure(t, failures[0], errcode.Refused, "`srpinit login "+rightGID+"` tries this path again")
		check.Equal(t, len(f.host().Drains.List()), 0)
		f.Refuse = nil
		check.Equal(t, len(f.undrain(rightGID)), 0)
		check.DeepEqual(t, f.paths(), before)
	})
}

func TestALoginUnderWayObeysANewDrain(t *testing.T) {
	onFourPaths(t, func(t *testing.T, f fourPaths) {
		drains := f.host().Drains
		unlock, err := drains.Lock(t.Context())
		check.NoError(t, err)
		defer unlock()
		f.Refuse = func(context.Context, string) ([]string, error) {
			return nil, drains.Write(resolve.DrainTable{{Port: leftGID}})
		}
		wantSkips(t, f.login(resolve.Options{}, fakehost.OnePort), 1)
		check.Equal(t, len(f.devicesOn(leftGID)), 0)
	})
}

func TestADrainedPortNeedNotBeOnTheFabric(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		f := fourPaths{Machine: m, t: t}
		_, failures := m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
		check.Equal(t, len(failures), 0)
		f.drain(leftGID)
		wantSkips(t, f.login(resolve.Options{RequireAll: true}), 1)
		check.Equal(t, len(f.devicesOn(rightGID)), 2)
	}, fakehost.Right)
}

func TestOtherProgramsPathsAreNotAttachedTwiceDuringADrain(t *testing.T) {
	onFourPaths(t, func(t *testing.T, f fourPaths) {
		f.login(resolve.Options{})
		check.NoError(t, os.RemoveAll(string(f.Tree)+"/run/srpinit/kernel"))
		f.drain(leftGID)
		f.WantLog(t, "another program made some of these sessions")
		wantSkips(t, f.login(resolve.Options{}), 2)
		check.Equal(t, len(f.sessions()), 2)
		check.Equal(t, len(f.undrain(leftGID)), 0)
		check.Equal(t, len(f.sessions()), 4)
	})
}
