package login_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

func TestPortIDs(t *testing.T) {
	const guid, ioc1, idExt = "0102030405060708", "1111222233334444", "aaaabbbbccccdddd"
	for _, tc := range []struct {
		class           ioc.Class
		source          login.ExtSource
		ext             ioc.Extension
		ioc             mad.GUID
		initiator, want string
	}{
		{0x0100, login.ExtFixed, 0, 0, "0000000000000000" + guid, idExt + ioc1},
		{0x0100, login.ExtFixed, 0xe, 0, "000000000000000e" + guid, idExt + ioc1},
		{0xff00, login.ExtFixed, 0xe, 0, guid + "000000000000000e", ioc1 + idExt},
		{0x0100, login.ExtTargetGUID, 0, 0, ioc1 + guid, idExt + ioc1},
		{0x0100, login.ExtReversed, 0, 0, "4444333322221111" + guid, idExt + ioc1},
		{0x0100, login.ExtIDExt, 0, 0, idExt + guid, idExt + ioc1},
		{0xff00, login.ExtIDExt, 0, 0x0005ad0000aa0007, "0000000000000000" + guid, "0005ad0000aa0007" + idExt},
	} {
		entry := testbed.Entry
		entry.Class = tc.class
		if tc.ioc != 0 {
			entry.IOCGUID = tc.ioc
		}
		initiator, port, err := login.Identity{GUID: testbed.Identity.GUID, ExtSource: tc.source, Ext: tc.ext}.PortIDs(entry)
		check.NoError(t, err)
		check.Equal(t, initiator.String()+" "+port.String(), tc.initiator+" "+tc.want)
	}
	for _, class := range []ioc.Class{0, 0x0001, 0x00ff, 0x0200} {
		_, _, err := testbed.Identity.PortIDs(login.Target{Class: class})
		check.ErrorIs(t, err, login.ErrClass)
	}
}

func dialer(b *testbed.Bed, cfg login.Config) func(context.Context, login.Target) (*login.Conn, error) {
	return func(ctx context.Context, entry login.Target) (*login.Conn, error) {
		return login.Dial(ctx, b.Initiator.CM(), testbed.Identity, entry, cfg)
	}
}

func TestOneSessionForEachEntry(t *testing.T) {
	controllers := []target.Controller{
		{
			Slot: 1, Profile: ib.IOControllerProfile{GUID: 0x10},
			Services: []target.Service{{ID: 0x21, IDExt: 0x31}, {ID: 0x22, IDExt: 0x32}},
		},
		{
			Slot: 2, Profile: ib.IOControllerProfile{GUID: 0x40, IOClass: 0x1234},
			Services: []target.Service{{ID: 0x23, IDExt: 0x33}},
		},
		{
			Slot: 4, Profile: ib.IOControllerProfile{GUID: 0x50, IOClass: 0xff00},
			Services: []target.Service{{ID: 0x24, IDExt: 0x34}},
		},
	}
	for _, rdmaCM := range []bool{false, true} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			served := b.Serve(target.Config{Controllers: controllers, Screen: func(req *srp.LoginReq) *connection.RejectError {
				if req.Target[7] == 0x31 {
					return target.Refusal(req, srp.RejectChannelLimit)
				}
				return nil
			}})
			found, err := ioc.Query(t.Context(), b.Initiator.MAD(), testbed.Entry.Addr)
			check.NoError(t, err)
			var entries []login.Target
			for _, c := range found {
				for _, s := range c.Services {
					entries = append(entries, login.NewTarget(testbed.Entry.Addr, c, s))
					if rdmaCM {
						entries[len(entries)-1].Service = testbed.Entry.Service
					}
				}
			}
			conns, err := login.Each(t.Context(), login.Policy{}, entries, dialer(b, login.Config{}))
			testbed.Settle()
			check.That(t, len(conns) == 2 && served.Channels() == 2, "%d connections: %v", len(conns), err)
			check.Equal(t, conns[0].Target.String(), "00000000000000320000000000000010")
			check.Equal(t, conns[1].Target.String(), "00000000000000500000000000000034")
			check.ErrorHas(t, err, "id_ext 0000000000000031 of controller 0000000000000010 at 192.0.2.2: "+
				"the target probably has no ACL for this initiator: "+
				"login of initiator 00000000000000000102030405060708 refused")
			check.ErrorHas(t, err,
				"id_ext 0000000000000033 of controller 0000000000000040 at 192.0.2.2: the controller has io_class 1234")
		})
	}
}

func TestOnlyPassingFailuresAreRetried(t *testing.T) {
	for failure, want := range map[error]int{
		&login.RejectError{Reason: srp.RejectInsufficientResources}: 3,
		&login.RejectError{Reason: srp.RejectUnableToEstablish}:     3,
		&connection.RejectError{Reason: ib.RejectInvalidServiceID}:  3,
		&connection.RejectError{Reason: ib.RejectNoResources}:       3,
		connection.ErrTimeout:                                                                  3,
		&login.RejectError{Reason: srp.RejectChannelLimit}:                                     1,
		&login.RejectError{Reason: srp.RejectUnableToAssociate}:                                1,
		&connection.RejectError{Reason: ib.RejectInvalidGID}:                                   1,
		errors.Join(&login.RejectError{Reason: srp.RejectChannelLimit}, connection.ErrTimeout): 3,
		login.ErrClass: 1,
	} {
		testbed.Run(t, func(t *testing.T, _ *testbed.Bed) {
			attempts := 0
			conns, err := login.Each(t.Context(), login.Policy{}, []login.Target{{}},
				func(context.Context, login.Target) (int, error) {
					attempts++
					return 0, failure
				})
			check.ErrorIs(t, err, failure)
			check.That(t, len(conns) == 0 && attempts == want, "%v: %d attempts", failure, attempts)
		})
	}
}

func TestBackoffGrowsAndJitters(t *testing.T) {
	pauses := make(map[time.Duration]bool)
	for range 20 {
		testbed.Run(t, func(t *testing.T, _ *testbed.Bed) {
			var at []time.Time
			conns, err := login.Each(t.Context(), login.Policy{Attempts: 9, Backoff: time.Second}, []login.Target{{}},
				func(context.Context, login.Target) (int, error) {
					at = append(at, time.Now())
					if len(at) < 4 {
						return 0, connection.ErrTimeout
					}
					return 7, nil
				})
			check.NoError(t, err)
			check.DeepEqual(t, conns, []int{7})
			for i := range 3 {
				pause, middle := at[i+1].Sub(at[i]), time.Second<<i
				check.That(t, pause >= middle/2 && pause <= middle*3/2+1, "pause %d is %v", i, pause)
				pauses[pause] = true
			}
		})
	}
	check.That(t, len(pauses) > 30, "only %d different pauses", len(pauses))
}

func TestDeadlineKeepsTheLastRefusal(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		b.Serve(target.Config{Port: 1})
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		_, err := login.Each(ctx, login.Policy{}, []login.Target{testbed.Entry}, dialer(b, login.Config{}))
		check.ErrorIs(t, err, context.DeadlineExceeded)
		check.Equal(t, check.ErrorAs[*connection.RejectError](t, err).Reason, ib.RejectInvalidServiceID)
	})
}

func TestLimits(t *testing.T) {
	for _, tc := range []struct {
		name           string
		served         target.Config
		profile, depth int
		cfg            login.Config
		asked          []uint32
		want           login.Limits
	}{
		{
			"defaults",
			target.Config{},
			0, 0,
			login.Config{},
			[]uint32{8260},
			login.Limits{Credits: 128, MessageSize: 8260, ImmediateOffset: 68},
		},
		{
			"profile",
			target.Config{Credits: 600},
			996, 512,
			login.Config{},
			[]uint32{996},
			login.Limits{Credits: 600, QueueDepth: 512, MessageSize: 996, ImmediateOffset: 68},
		},
		{
			"no profile",
			target.Config{MessageSize: 200},
			0, 0,
			login.Config{},
			[]uint32{8260, 4164, 996, 260, 64},
			login.Limits{Credits: 128, MessageSize: 64},
		},
		{
			"withheld",
			target.Config{NoImmediateData: true},
			0, 0,
			login.Config{},
			[]uint32{8260},
			login.Limits{Credits: 128, MessageSize: 8260},
		},
		{
			"unwanted",
			target.Config{},
			0, 0,
			login.Config{NoImmediateData: true},
			[]uint32{8260},
			login.Limits{Credits: 128, MessageSize: 8260},
		},
		{"too small", target.Config{}, 63, 0, login.Config{}, nil, login.Limits{}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
				var asked []uint32
				tc.served.Screen = func(req *srp.LoginReq) *connection.RejectError {
					asked = append(asked, req.MaxIULen)
					return nil
				}
				b.Serve(tc.served)
				entry := testbed.Entry
				entry.MessageSize, entry.QueueDepth = tc.profile, tc.depth
				conn, err := dialer(b, tc.cfg)(t.Context(), entry)
				check.DeepEqual(t, asked, tc.asked)
				if tc.asked == nil {
					check.ErrorHas(t, err, "limited to 63 bytes")
					return
				}
				check.NoError(t, err)
				check.Equal(t, conn.Limits, tc.want)
			})
		})
	}
}

func TestSecondLoginEvictsUnlessMultichannel(t *testing.T) {
	for _, multichannel := range []bool{false, true} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			b.Serve(target.Config{})
			first, err := dialer(b, login.Config{})(t.Context(), testbed.Entry)
			check.NoError(t, err)
			_, err = dialer(b, login.Config{Multichannel: multichannel})(t.Context(), testbed.Entry)
			check.NoError(t, err)
			testbed.Settle()
			check.Equal(t, errors.Is(first.Err(), connection.ErrDisconnected), !multichannel)
		})
	}
}
