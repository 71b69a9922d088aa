package attach_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/mad"
)

// overLo is a TARGET behind the interface lo, which every machine has. Nothing is sent to it.
const overLo = "id_ext=a01,ioc_guid=a00,src=127.0.0.1,dest=192.0.2.2:5555"

// ethernetHost is a machine whose lo lies on a bond, and that on the card eth0.
type ethernetHost struct {
	*fakehost.Machine
	t      *testing.T
	target config.Target
}

func onEthernet(t *testing.T, test func(*testing.T, ethernetHost)) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		target, err := config.ParseTarget(overLo)
		check.NoError(t, err)
		e := ethernetHost{m, t, target}
		e.answerKnocks(connection.ErrTimeout)
		check.NoError(t, os.RemoveAll(e.path("sys/class/infiniband")))
		e.put("sys/class/net", "lo/lower_bond0", "bond0/lower_eth0", "eth0/device/uevent")
		e.put("proc/sys/kernel", "osrelease 6.12")
		e.put("lib/modules/6.12",
			"modules.alias alias auxiliary:mlx5_core.eth mlx5_core\nalias auxiliary:mlx5_core.rdma mlx5_ib",
			"modules.dep net/mlx5_core.ko:\nextra/mlx5_ib.ko.xz: net/mlx5_core.ko extra/ib_core.ko\nx/infiniband/qedr.ko:")
		test(t, e)
	})
}

func (e ethernetHost) path(name string) string { return filepath.Join(string(e.Tree), name) }

func (e ethernetHost) put(dir string, items ...string) { check.NoError(e.t, e.Put(dir, items...)) }

// addCard gives eth0 its Ethernet driver and its auxiliary devices.
func (e ethernetHost) addCard(driver string, functions ...string) {
	const device = "sys/class/net/eth0/device"
	check.NoError(e.t, os.Symlink("../drivers/"+driver, e.path(device+"/driver")))
	for _, name := range functions {
		e.put(device, fmt.Sprintf("%s.%s.0/uevent MODALIAS=auxiliary:%[1]s.%[2]s", driver, name))
	}
}

func (e ethernetHost) addModule(name, state string) {
	e.put("sys/module/"+name, "initstate "+state)
	check.NoError(e.t, os.Chtimes(e.path("sys/module/"+name), time.Now(), time.Now()))
}

// addRoCE adds a port with lo's address, for each of these versions.
func (e ethernetHost) addRoCE(types ...string) {
	items := []string{"link_layer Ethernet"}
	for n, kind := range types {
		items = append(items, fmt.Sprintf("gid_attrs/types/%d %s", n+1, kind), fmt.Sprintf("gids/%d ::ffff:127.0.0.1", n+1))
	}
	check.NoError(e.t, e.AddPort(ibsrp.Port{Device: "rdma0", Number: 1}, 0, mad.GID{15: 0x11}, items...))
}

func (e ethernetHost) addIWARP(items ...string) {
	items = append(items, "link_layer Ethernet", "../../node_type 4: RNIC", "gid_attrs/types/0 IB/RoCE v1")
	check.NoError(e.t, e.AddPort(ibsrp.Port{Device: "rdma0", Number: 1}, 0, mad.GID{0x52, 0x54, 0, 0, 0, 3}, items...))
}

// later runs change after a pause. The test waits for it.
func (e ethernetHost) later(pause time.Duration, change func()) {
	var done sync.WaitGroup
	done.Go(func() {
		time.Sleep(pause)
		change()
	})
	e.t.Cleanup(done.Wait)
}

// choose returns the choice of a login, and how long it has taken.
func (e ethernetHost) choose() (usesKernel bool, took time.Duration) {
	began := time.Now()
	usesKernel = e.Host(e.t).LoadAndChoose(e.t.Context(), e.target, backend.Auto)
	return usesKernel, time.Since(began)
}

func TestALoginLoadsTheDriverAndWaitsForItsAdapter(t *testing.T) {
	for module, card := range map[string][]string{"mlx5_ib": {"mlx5_core", "eth", "rdma"}, "qedr": {"qede"}} {
		onEthernet(t, func(t *testing.T, e ethernetHost) {
			e.addCard(card[0], card[1:]...)
			e.Loaded = func(name string) error {
				e.addModule(name, "live")
				e.later(2*time.Second, func() { e.addRoCE("IB/RoCE v1", "RoCE v2") })
				return nil
			}
			check.That(t, e.Host(t).UsesKernel(t.Context(), e.target, backend.Auto), "a look predicts UDP")
			check.Equal(t, len(e.Modules()), 0)
			attached, failures := e.Login(t, overLo, resolve.Options{})
			check.That(t, len(attached) == 1 && attached[0].Port == "rdma0:1", "got %v, %v", attached, failures)
			check.DeepEqual(t, e.Modules(), []string{module, "ib_srp", "sd_mod"})
		})
	}
}

func TestANewAdapterIsUsedOnlyOnceTheKernelsModulesHaveIt(t *testing.T) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		e.addCard("mlx5_core", "rdma")
		e.addModule("mlx5_ib", "coming")
		e.put("sys/class", "infiniband_srp/loaded", "infiniband_mad/abi_version 5")
		e.later(1010*time.Millisecond, func() { e.addRoCE("RoCE v2") })
		e.later(1210*time.Millisecond, func() { e.put("sys/class/infiniband_srp", "srp-rdma0-1/add_target") })
		e.later(1410*time.Millisecond, func() { e.put("sys/class/infiniband_mad", "umad0/ibdev rdma0") })
		usesKernel, took := e.choose()
		check.That(t, usesKernel && took == 1450*time.Millisecond, "got %v after %v", usesKernel, took)
	})
}

func TestOnlyTheFirstCommandWaitsForADriverWithoutAnAdapter(t *testing.T) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		e.addCard("qede")
		e.Loaded = func(name string) error {
			e.addModule(name, "live")
			return nil
		}
		usesKernel, took := e.choose()
		check.That(t, !usesKernel && took >= 5*time.Second && took < 6*time.Second, "got %v after %v", usesKernel, took)
		usesKernel, took = e.choose()
		check.That(t, !usesKernel && took == 0, "got %v after %v", usesKernel, took)
	})
}

func TestNoDriverIsLoaded(t *testing.T) {
	const socket = "udp header\n 7: 0100007F:12B7 00000000:0000 07"
	for name, file := range map[string][2]string{
		"blacklist":       {"etc/modprobe.d", "a.conf # no RDMA\nblacklist \\\n  mlx5-ib"},
		"install":         {"usr/lib/modprobe.d", "a.conf install mlx5_ib /bin/false"},
		"command line":    {"proc", "cmdline ro modprobe.blacklist=nouveau,mlx5_ib"},
		"no more modules": {"proc/sys/kernel", "modules_disabled 1"},
		"not installed":   {"lib/modules/6.12", "modules.dep net/mlx5_core.ko:"},
		"RoCE is off":     {"sys/class/net/eth0/device", "mlx5_core.rdma.0/uevent"},
		"UDP is in use":   {"proc/net", socket},
	} {
		onEthernet(t, func(t *testing.T, e ethernetHost) {
			e.addCard("mlx5_core", "eth", "rdma")
			e.put(file[0], file[1])
			check.That(t, !e.Host(t).UsesKernel(t.Context(), e.target, backend.Auto), "%s: a look predicts the kernel", name)
			usesKernel, took := e.choose()
			check.That(t, !usesKernel && took == 0 && len(e.Modules()) == 0, "%s: got %v after %v", name, usesKernel, took)
		})
	}
}

func TestNoDriverIsLoadedUnderASessionThatWaitsForTheDaemon(t *testing.T) {
	released, err := os.ReadFile("../daemon/testdata/released/record.json")
	check.NoError(t, err)
	var record json.RawMessage // the first of several
	check.NoError(t, json.NewDecoder(bytes.NewReader(released)).Decode(&record))
	record = bytes.ReplaceAll(record, []byte("192.0.2.17"), []byte("127.0.0.1"))
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		e.addCard("mlx5_core", "rdma")
		e.put("run/sessions", "srp0.json "+string(record))
		h, err := attach.NewHost(config.Default(),
			attach.Env{Driver: e.Driver(), Daemon: client.Client{Dir: rundir.Dir(e.path("run"))}})
		check.NoError(t, err)
		defer h.Close()
		usesKernel := h.LoadAndChoose(t.Context(), e.target, backend.Auto)
		check.That(t, !usesKernel && len(e.Modules()) == 0, "got %v, and loaded %v", usesKernel, e.Modules())
	})
}

func TestAFileHidesADistributionsBlacklist(t *testing.T) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		e.addCard("mlx5_core", "rdma")
		e.put("", "lib/modprobe.d/a.conf blacklist mlx5_ib", "etc/modprobe.d/a.conf # blacklist mlx5_ib")
		check.That(t, e.Host(t).UsesKernel(t.Context(), e.target, backend.Auto), "a look predicts UDP")
	})
}

func TestADriverThatFailsToLoad(t *testing.T) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		e.addCard("mlx5_core", "rdma")
		e.Loaded = func(string) error { return errors.New("key was rejected") }
		usesKernel, took := e.choose()
		check.That(t, !usesKernel && took == 0, "got %v after %v", usesKernel, took)
		e.WantLog(t, "key was rejected")

		e.Loaded = func(string) error { return fs.ErrPermission }
		_, failures := e.Login(t, overLo, resolve.Options{})
		check.ErrorHas(t, failures[0], "eth0's RDMA driver mlx5_ib is not loaded")
		check.That(t, strings.Contains(errcode.Hint(failures[0]), "root"), "got %q", errcode.Hint(failures[0]))
	})
}

func TestADriverThatAnotherProgramIsLoading(t *testing.T) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		e.addCard("mlx5_core", "rdma")
		e.addModule("mlx5_ib", "coming")
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		_, failures := e.Host(t).Attach(ctx, []config.Target{e.target}, resolve.Options{}, backend.AttachOptions{})
		check.ErrorHas(t, failures[0], "mlx5_ib is still starting")

		e.later(20*time.Second, func() { e.addRoCE("RoCE v2") })
		usesKernel, _ := e.choose()
		check.That(t, usesKernel && len(e.Modules()) == 0, "got %v, and loaded %v", usesKernel, e.Modules())
	})
}

func TestANewAddressGetsItsGIDLater(t *testing.T) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		e.addRoCE()
		e.put("sys/class/net/eth0/device", "infiniband/rdma0")
		e.later(120*time.Millisecond, func() { e.addRoCE("RoCE v2") })
		usesKernel, _ := e.choose()
		check.That(t, usesKernel, "it has chosen UDP")
	})
}

func TestOwnRoCEIsDoubtedOnlyWhereAnAdapterMayTakeItsPackets(t *testing.T) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		doubt := func() error { return e.Host(t).Ports.CheckOwnRoCE(e.target.Source) }
		check.NoError(t, doubt())
		e.addCard("mlx5_core", "rdma")
		check.ErrorHas(t, doubt(), "mlx5_ib may cut off")
		e.addModule("mlx5_ib", "live")
		e.addRoCE("IB/RoCE v1")
		check.NoError(t, doubt())
		e.addRoCE("IB/RoCE v1", "RoCE v2")
		check.ErrorHas(t, doubt(), "rdma0:1 may take the packets")
	})
}

func TestRoCEv1(t *testing.T) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		e.addRoCE("IB/RoCE v1")
		e.serveRoCEv1()
		e.Refuse = func(context.Context, string) ([]string, error) { return nil, unix.EHOSTUNREACH }
		_, failures := e.Login(t, overLo, resolve.Options{})
		check.That(t, strings.Contains(errcode.Hint(failures[0]), "up with RoCE v1"), "got %q", errcode.Hint(failures[0]))
		e.Refuse = nil
		attached, failures := e.Login(t, overLo, resolve.Options{})
		check.That(t, len(attached) == 1 && attached[0].Port == "rdma0:1", "got %v, %v", attached, failures)
	})
}

func TestTheInterfacesOfAnIWARPPort(t *testing.T) {
	const mac = "address 52:54:00:00:00:03"
	for name, c := range map[string]struct {
		own        string // as the port names it
		interfaces []string
		want       bool
	}{
		"its own":          {"lo", []string{"lo/" + mac}, true},
		"a VLAN":           {"bond0", []string{"lo/uevent DEVTYPE=vlan", "bond0/" + mac}, true},
		"a bridge":         {"bond0", []string{"lo/uevent DEVTYPE=bridge", "lo/" + mac, "bond0/" + mac}, false},
		"a container's":    {"lo", []string{"lo/address 02:00:00:00:00:01"}, false},
		"an older kernel":  {"", []string{"lo/" + mac}, true},
		"another, unnamed": {"", []string{"lo/address 02:00:00:00:00:01"}, false},
	} {
		onEthernet(t, func(t *testing.T, e ethernetHost) {
			e.addIWARP("gid_attrs/ndevs/0 " + c.own)
			e.put("sys/class/net", c.interfaces...)
			usesKernel, _ := e.choose()
			check.That(t, usesKernel == c.want, "%s: got %v", name, usesKernel)
		})
	}
}

func onIWARP(t *testing.T, test func(*testing.T, ethernetHost)) {
	onEthernet(t, func(t *testing.T, e ethernetHost) {
		e.addIWARP()
		e.put("sys/class/net/lo", "address 52:54:00:00:00:03")
		test(t, e)
	})
}

func TestTheInitiatorIDOnIWARP(t *testing.T) {
	const zero = "0000000000000000"
	for setting, want := range map[string]string{
		"login.attempts=1": "505400fffe000003" + zero, "initiator_ext=0": zero + zero,
		"initiator_ext=7": "0000000000000007" + zero,
	} {
		onIWARP(t, func(t *testing.T, e ethernetHost) {
			attached, failures := e.Login(t, overLo, resolve.Options{}, setting)
			check.That(t, len(attached) == 1 && attached[0].Initiator == want, "got %v, %v", attached, failures)
		})
	}
}

func TestARefusalOnIWARPIsRetriedAndNamesTheACL(t *testing.T) {
	for _, reason := range []string{"0xffffff98", "0xffffff91"} { // as siw and as cxgb4 report it
		onIWARP(t, func(t *testing.T, e ethernetHost) {
			e.Refuse = func(context.Context, string) ([]string, error) {
				return []string{
					"scsi host0:   REJ reason " + reason, "scsi host0: ib_srp: Connection 0/1 to 192.0.2.2 failed",
				}, unix.ECONNRESET
			}
			_, failures := e.Login(t, overLo, resolve.Options{})
			code, hint := errcode.Classify(failures[0])
			check.That(t, code == errcode.Refused && errcode.Retryable(failures[0]) &&
				strings.Contains(hint, "0x505400fffe0000030000000000000000"), "got %v: %s", failures, hint)
		})
	}
}

func TestAnIWARPPathIsJudgedByPingsOnlyIfItsTargetAnswersThem(t *testing.T) {
	for atLogin, want := range map[error]string{nil: ibsrp.Unreachable, os.ErrDeadlineExceeded: ibsrp.Running} {
		onIWARP(t, func(t *testing.T, e ethernetHost) {
			e.PingError = atLogin
			attached, _ := e.Login(t, overLo, resolve.Options{})
			e.PingError = os.ErrDeadlineExceeded
			check.Equal(t, e.Host(t).Kernel.CheckPaths(t.Context(), attached)[0].State, want)
		})
	}
}
