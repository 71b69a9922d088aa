package resolve_test

import (
	"slices"
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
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
	both, one := []string{
		fakehost.Left.GID().String(),
		fakehost.Right.GID().String(),
	}, []string{fakehost.Right.GID().String()}
	for name, want := range map[string][]string{
		"eui.0000000000000A00":                    both,
		"00:00:00:00:00:00:0a:00":                 both,
		"0000000000000a01" + fakehost.Controller:  both, // the target port ID
		fakehost.Controller + "0000000000000a01":  both,
		"0000:0000:0000:0044":                     one,
		"ib." + fakehost.Right.GID().String():     one,
		"fe80::44":                                one,
		"fe80:0000:0000:0000:0000:0000:0000:0044": one,
	} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			attached, failures := m.Login(t, name, resolve.Options{}, "initiator_ext=target-guid")
			check.That(t, len(failures) == 0, "%s: %v", name, failures)
			check.DeepEqual(t, addresses(attached), want)

			m.Login(t, fakehost.Controller, resolve.Options{}, "initiator_ext=target-guid")
			m.Login(t, fakehost.Other.IOC.String(), resolve.Options{})
			all, err := m.Host(t).Attached(t.Context())
			check.NoError(t, err)
			found, err := m.Host(t).Find(t.Context(), all, name)
			check.NoError(t, err)
			check.DeepEqual(t, addresses(found), want)
		}, fakehost.Left, fakehost.Right, fakehost.Other)
	}
}

func TestNameOfSomethingElseSaysSo(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		for name, want := range map[string]string{
			"0000000000000a01": "an id_ext of controller " + fakehost.Controller,
			"0000000000000012": "this machine's own port mlx5_0:2",
			"fec0::33":         "Name it as " + fakehost.Left.GID().String(),
			"fe80::99":         "no target port",
			"0000000000000099": "no controller",
		} {
			_, failures := m.Login(t, name, resolve.Options{})
			fakehost.WantFailure(t, failures[0], errcode.NotFound, want)
		}
		m.WantLines(t)
	}, fakehost.Left)
}

func TestGUIDOfAPortWithSeveralControllers(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		service := func(guid mad.GUID) ioc.Target {
			return ioc.Target{Addr: mad.Addr{GID: fakehost.Left.GID()}, Controller: ioc.Controller{GUID: guid}}
		}
		name := config.Target{Form: config.FormIOCGUID, IOCGUID: fakehost.Left.GUID}
		_, err := m.Host(t).Resolver.Named([]ioc.Target{service(1), service(2)}, name)
		fakehost.WantFailure(t, err, errcode.NotFound,
			"a port with several controllers: 0000000000000001 0000000000000002")

		named, err := m.Host(t).Resolver.Named([]ioc.Target{service(1), service(fakehost.Left.GUID)}, name)
		check.NoError(t, err)
		check.DeepEqual(t, named, []ioc.Target{service(fakehost.Left.GUID)})
	})
}

func TestScanLeavesAControllerThatIsNamedByAPort(t *testing.T) {
	for _, name := range []string{"0000000000000044", "fe80::44", fakehost.Controller + "0000000000000a01"} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			named, err := config.ParseTarget(name)
			check.NoError(t, err)
			o := resolve.Options{Fabric: true, Rules: config.Rules{{Allow: true}}, Except: resolve.NamedGUIDs(named)}
			attached, _ := m.Login(t, "0000000000000000", o)
			check.DeepEqual(t, addresses(attached), []string{fakehost.Other.GID().String()})
		}, fakehost.Left, fakehost.Right, fakehost.Other)
	}
}

func TestViaTakesAPortsGUIDOrGID(t *testing.T) {
	for _, via := range []string{"0x0000000000000012", "fe80:0000:0000:0000:0000:0000:0000:0012"} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			attached, failures := m.Login(t, fakehost.Controller, resolve.Options{}, "via="+via)
			check.That(t, len(attached) == 1 && attached[0].Port == "mlx5_0:2", "got %v, %v", attached, failures)
		}, fakehost.Left)
	}
}
