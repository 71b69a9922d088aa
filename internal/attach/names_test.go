package attach_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

func addresses(attached []backend.Attachment) (gids []string) {
	for _, a := range attached {
		gids = append(gids, a.Address)
	}
	slices.Sort(gids)
	return slices.Compact(gids)
}

func TestLoginAndLogoutTakeEveryName(t *testing.T) {
	both, one := []string{left.GID().String(), right.GID().String()}, []string{right.GID().String()}
	for name, want := range map[string][]string{
		"eui.0000000000000A00":                    both,
		"00:00:00:00:00:00:0a:00":                 both,
		"0000000000000a01" + controller:           both, // the target port ID
		controller + "0000000000000a01":           both,
		"0000:0000:0000:0044":                     one,
		"ib." + right.GID().String():              one,
		"fe80::44":                                one,
		"fe80:0000:0000:0000:0000:0000:0000:0044": one,
	} {
		run(t, func(t *testing.T, m *machine) {
			attached, failures := m.login(t, name, resolve.Options{}, "initiator_ext=target-guid")
			check.That(t, len(failures) == 0, "%s: %v", name, failures)
			check.DeepEqual(t, addresses(attached), want)

			m.login(t, controller, resolve.Options{}, "initiator_ext=target-guid")
			m.login(t, other.IOC.String(), resolve.Options{})
			all, err := m.host(t).Attached(t.Context())
			check.NoError(t, err)
			found, err := m.host(t).Find(t.Context(), all, name)
			check.NoError(t, err)
			check.DeepEqual(t, addresses(found), want)
		}, left, right, other)
	}
}

func TestNameOfSomethingElseSaysSo(t *testing.T) {
	run(t, func(t *testing.T, m *machine) {
		for name, want := range map[string]string{
			"0000000000000a01": "an id_ext of controller " + controller,
			"0000000000000012": "this machine's own port mlx5_0:2",
			"fec0::33":         "Name it as " + left.GID().String(),
			"fe80::99":         "no target port",
			"0000000000000099": "no controller",
		} {
			_, failures := m.login(t, name, resolve.Options{})
			wantFailure(t, failures[0], errcode.NotFound, want)
		}
		m.wantLines(t)
	}, left)
}

func TestGUIDOfAPortWithSeveralControllers(t *testing.T) {
	run(t, func(t *testing.T, m *machine) {
		service := func(guid mad.GUID) ioc.Target {
			return ioc.Target{Addr: mad.Addr{GID: left.GID()}, Controller: ioc.Controller{GUID: guid}}
		}
		name := config.Target{Form: config.FormIOCGUID, IOCGUID: left.GUID}
		_, err := m.host(t).Resolver.Named([]ioc.Target{service(1), service(2)}, name)
		wantFailure(t, err, errcode.NotFound, "a port with several: 0000000000000001 0000000000000002")

		named, err := m.host(t).Resolver.Named([]ioc.Target{service(1), service(left.GUID)}, name)
		check.NoError(t, err)
		check.DeepEqual(t, named, []ioc.Target{service(left.GUID)})
	})
}

func TestScanLeavesAControllerThatIsNamedByAPort(t *testing.T) {
	for _, name := range []string{"0000000000000044", "fe80::44", controller + "0000000000000a01"} {
		run(t, func(t *testing.T, m *machine) {
			named, err := config.ParseTarget(name)
			check.NoError(t, err)
			o := resolve.Options{Fabric: true, Rules: config.Rules{{Allow: true}}, Except: resolve.NamedGUIDs(named)}
			attached, _ := m.login(t, "0000000000000000", o)
			check.DeepEqual(t, addresses(attached), []string{other.GID().String()})
		}, left, right, other)
	}
}

func TestViaTakesAPortsGUIDOrGID(t *testing.T) {
	for _, via := range []string{"0x0000000000000012", "fe80:0000:0000:0000:0000:0000:0000:0012"} {
		run(t, func(t *testing.T, m *machine) {
			attached, failures := m.login(t, controller, resolve.Options{}, "via="+via)
			check.That(t, len(attached) == 1 && attached[0].Port == "mlx5_0:2", "got %v, %v", attached, failures)
		}, left)
	}
}

func TestFindTakesAWWID(t *testing.T) {
	const digits = "60014055b1ab00100000000000000000"
	all := []backend.Attachment{{Path: "host1", IOCGUID: 7}, {Path: "host2"}}
	for i, wwid := range []string{"naa." + digits, "eui.0000000000000007"} {
		all[i].Disks = make([]backend.Disk, 1)
		all[i].Disks[0].WWID = wwid
	}
	run(t, func(t *testing.T, m *machine) {
		for _, name := range []string{"naa." + digits, "3" + digits, "WWID=NAA." + digits} {
			found, err := m.host(t).Find(t.Context(), all, name)
			check.That(t, len(found) == 1 && found[0].Path == "host1", "%s: got %v, %v", name, found, err)
			_, err = m.host(t).Find(t.Context(), all[1:], name)
			wantFailure(t, err, errcode.NotFound, "not attached")
		}
		_, err := m.host(t).Find(t.Context(), all, "eui.0000000000000007")
		wantFailure(t, err, errcode.BadInput, "both a disk and a target")
	})
}

func TestDeadlineNamesNoFabric(t *testing.T) {
	run(t, func(t *testing.T, _ *machine) {
		ctx, cancel := errcode.WithTimeout(t.Context(), time.Second)
		defer cancel()
		<-ctx.Done()
		for _, err := range []error{context.Cause(ctx), mad.ErrTimeout, connection.ErrTimeout} {
			kind, next := errcode.Classify(err)
			check.That(t, kind == errcode.TimedOut && !strings.Contains(next, "RoCE"), "got %d, %q", kind, next)
		}
	})
}
