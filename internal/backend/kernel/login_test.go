package kernel_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad/umad"
)

func timers(m *fakehost.Machine, path string) string {
	dir := "sys/class/srp_remote_ports/port-" + strings.TrimPrefix(path, "host") + ":1/"
	return m.Get(dir+"reconnect_delay") + " " + m.Get(dir+"fast_io_fail_tmo") + " " + m.Get(dir+"dev_loss_tmo")
}

func TestLoginTakesEveryPath(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		attached, failures := m.Login(t, fakehost.Controller, resolve.Options{}, "initiator_ext=target-guid",
			"kernel.ch_count=2")
		check.That(t, len(attached) == 4 && len(failures) == 0, "got %v, %v", attached, failures)
		const rest = ",ch_count=2,max_it_iu_size=4148"
		m.WantLines(t,
			fakehost.Line(1, "33", "ffff", ",initiator_ext=0000000000000033"+rest), fakehost.Line(1, "44", "ffff",
				",initiator_ext=0000000000000044"+rest),
			fakehost.Line(2, "33", "ffff", ",initiator_ext=0000000000000033"+rest), fakehost.Line(2, "44", "ffff",
				",initiator_ext=0000000000000044"+rest))
		check.Equal(t, attached[3].Initiator, "00000000000000330000000000000012")
		check.DeepEqual(t, slices.Compact(slices.Sorted(slices.Values(m.Modules()))), []string{"ib_srp", "sd_mod"})
		check.That(t, strings.Contains(m.Log.String(),
			`"asked":2,"granted":1,"message":"the session does not have the stated ch_count"`), "got %s", &m.Log)

		join(t, m, attached...)
		for _, a := range attached {
			check.Equal(t, timers(m, a.Name), "5 5 off")
		}
		check.NoError(t, os.RemoveAll(string(m.Tree)+"/sys/class/block"))
		_, failures = m.Host(t).Logout(t.Context(), attached[1:], false)
		check.Equal(t, len(failures), 0)
		check.Equal(t, timers(m, attached[0].Name), "5 600 off") // the last path is worth waiting for
	}, fakehost.Left, fakehost.Right, fakehost.Other)
}

func TestSecondPortOfATargetCannotShareAStatedExtension(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.SetPort(t, 1, "pkeys/1 0x8001") // a second partition is no second path
		m.SetPort(t, 2, "state 1: DOWN")
		for _, again := range []bool{false, true} {
			attached, failures := m.Login(t, fakehost.Controller, resolve.Options{}, "initiator_ext=none")
			check.That(t, len(attached) == 1 && attached[0].Address == fakehost.Left.GID().String() &&
				attached[0].Reused == again && len(failures) == 1, "got %v, %v", attached, failures)
			fakehost.WantFailure(t, failures[0], errcode.InUse, "--initiator-ext")
		}
	}, fakehost.Left, fakehost.Right)
}

func TestPartitions(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.SetPort(t, 1, "pkeys/1 0x8001")
		_, failures := m.Login(t, fakehost.Controller, resolve.Options{PKey: 0x8002})
		fakehost.WantFailure(t, failures[0], errcode.NotFound, "no controller")
		attached, _ := m.Login(t, fakehost.Controller, resolve.Options{PKey: 0x0001, Class: ioc.ClassOldSRP})
		m.WantLines(t, fakehost.Line(1, "33", "8001", ",io_class=ff00,max_it_iu_size=4148"))
		check.Equal(t, attached[0].Initiator, "00000000000000110000000000000000")

		attached, failures = m.Login(t, fakehost.Controller, resolve.Options{}, "via=mlx5_0:1")
		check.That(t, len(failures) == 0 && attached[0].Reused, "got %v, %v", attached, failures)
	}, fakehost.Left)
}

func TestStatedTargetSkipsPortsOfOtherFabrics(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.SA(t, 9)
		m.SetPort(t, 1, "sm_lid 0x9")
		attached, failures := m.Login(t, "ib_srp::7:99:"+fakehost.Left.GID().String()+"::a02:1:a01:a00", resolve.Options{})
		check.That(t, len(attached) == 1 && len(failures) == 0, "got %v, %v", attached, failures)
		m.WantLines(t, fakehost.Line(2, "33", "ffff", ",initiator_ext=0000000000000007"))
		check.That(t, strings.Contains(m.Log.String(), "cannot choose the initiator's GUID"), "got %s", &m.Log)
	}, fakehost.Left)
}

func TestTopspinGetsTheNodeGUID(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		attached, _ := m.Login(t, "id_ext=1,ioc_guid=0005ad0000aa0007,dgid=fe80::1,service_id=66,initiator_ext=7",
			resolve.Options{}, "via=mlx5_0:2")
		check.Equal(t, attached[0].Initiator, "00000000000000000000000000000010")
		attached, _ = m.Login(t, "id_ext=1,ioc_guid=0005ad0000aa0007,dgid=fe80::1,service_id=66", resolve.Options{},
			"via=mlx5_0:2")
		check.That(t, attached[0].Reused && len(m.Lines()) == 1, "a second login has the same IDs: %v", m.Lines())
	})
}

func TestReasonsComeFromTheLog(t *testing.T) {
	const dgid, sgid = "fe80:0000:0000:0000:0000:0000:0000:0033", "fe80:0000:0000:0000:0000:0000:0000:0011"
	failed := func(host, to string) string { return "scsi " + host + ": ib_srp: Connection 0/2 to " + to + " failed" }
	for _, tc := range []struct {
		message  string
		errno    unix.Errno
		kind     errcode.Code
		want     string
		attempts int
	}{
		{
			"ib_srp: SRP LOGIN from " + sgid + " to " + dgid + " REJECTED, reason 0x00010006", unix.ECONNRESET, errcode.Refused,
			"ACL. Add its port ID there: 0x00000000000000000000000000000011", 1,
		},
		{
			"ib_srp: SRP LOGIN from " + sgid + " to " + dgid + " REJECTED, reason 0x00010001", unix.ECONNRESET, errcode.Refused,
			"probably disabled", 3,
		},
		{"ib_srp: SRP_LOGIN_REJ: requested max_it_iu_len too large", unix.ECONNRESET, errcode.Refused, "0x00010002", 4},
		{"  REJ reason 0x3", unix.ECONNRESET, errcode.Refused, "lower their channel counts", 3},
		{"  REJ reason 0x8", unix.ECONNRESET, errcode.Refused, "Compare service_id", 3},
		{"  REJ reason: stale connection", unix.ECONNRESET, errcode.Refused, "reason 10", 3},
		{"ib_srp: Sending CM REQ failed", unix.ECONNRESET, errcode.TimedOut, "no answer from fe80", 3},
		{
			"ib_srp: Path record query failed: sgid " + sgid + ", dgid " + dgid + ", pkey 0xffff", unix.EINVAL, errcode.TimedOut,
			"no path to the target in partition ffff", 3,
		},
		{
			"ib_srp: Path record query failed: sgid " + sgid + ", dgid " + dgid + ", pkey 0xffff", unix.ETIMEDOUT,
			errcode.TimedOut, "sminfo", 3,
		},
		{"ib_srp: nothing", unix.EAGAIN, errcode.TimedOut, "the subnet manager does not answer yet", 3},
		{"ib_srp: something new", unix.ECONNRESET, errcode.Refused, "dmesg", 1},
		{"ib_srp: something new", unix.ENOMEM, errcode.Failed, "cannot allocate memory", 1},
	} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			m.Refuse = func(context.Context, string) ([]string, error) {
				return []string{ // amid the failures of logins on other ports
					"scsi host4:   REJ reason 0xc", failed("host4", "fe80:0000:0000:0000:0000:0000:0000:0044"),
					"scsi host4: " + tc.message,
					"scsi host5: ib_srp: SRP LOGIN from fe80:0000:0000:0000:0000:0000:0000:0012 to " + dgid +
						" REJECTED, reason 0x00010003",
					failed("host4", dgid), failed("host5", dgid),
				}, tc.errno
			}
			_, failures := m.Login(t, fakehost.Stated, resolve.Options{}, "via=mlx5_0:1")
			fakehost.WantFailure(t, failures[0], tc.kind, tc.want)
			check.Equal(t, len(m.Lines()), tc.attempts)
		})
	}
}

func TestSmallerMessagesAndSlowLogins(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		start := time.Now()
		m.Refuse = func(ctx context.Context, line string) ([]string, error) {
			if len(m.Lines()) == 0 {
				<-ctx.Done()
				return nil, context.Cause(ctx)
			} else if strings.HasSuffix(line, ",max_it_iu_size=996") {
				return nil, nil
			}
			return []string{
				"scsi host0: ib_srp: SRP_LOGIN_REJ: requested max_it_iu_len too large",
				"scsi host0: ib_srp: Connection 0/1 to fe80::33 failed",
			}, unix.ECONNRESET
		}
		attached, failures := m.Login(t, fakehost.Stated, resolve.Options{}, "via=mlx5_0:1")
		check.That(t, len(attached) == 1 && len(m.Lines()) == 4 && time.Since(start).Round(time.Second) == 15*time.Second,
			"got %v after %v", failures, m.Lines())
	})
}

func TestSessionsOfOthers(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.SetPort(t, 1, "link_layer Ethernet", "gid_attrs/types/1 RoCE v2", "gids/1 ::ffff:192.0.2.3")
		const ids = "id_ext=0000000000000001,ioc_guid=0000000000000002"
		for _, rest := range []string{",dest=192.0.2.2:5555", ",dest=192.0.2.12:5555,initiator_ext=0000000000000001"} {
			check.NoError(t, m.Store(t.Context(), "srp-mlx5_0-1/add_target", ids+rest))
		}
		attached, _ := m.Login(t, ids+",src=192.0.2.3,dest=192.0.2.12:5555,initiator_ext=1", resolve.Options{})
		check.That(t, attached[0].Name == "host1" && attached[0].Reused && !attached[0].Ours, "got %+v", attached)
		check.Equal(t, timers(m, "host1"), "10 15 600")
		_, failures := m.Login(t, ids+",src=192.0.2.3,dest=192.0.2.2:5556", resolve.Options{})
		fakehost.WantFailure(t, failures[0], errcode.InUse, "192.0.2.2:5555")

		attached, _ = m.Login(t, ids+",dest=192.0.2.2:5555,initiator_ext=2", resolve.Options{}, "via=192.0.2.3",
			"kernel.dev_loss_tmo=60")
		check.Equal(t, m.Lines()[4], "srp-mlx5_0-1 "+ids+",src=192.0.2.3,dest=192.0.2.2:5555,initiator_ext=0000000000000002")
		check.Equal(t, timers(m, attached[0].Name), "5 off 60") // there is no map
		check.That(t, strings.Contains(m.Log.String(), "under another initiator ID"), "got %s", &m.Log)

		all, _ := m.Host(t).Attached(t.Context())
		found, err := m.Host(t).Find(t.Context(), all, "192.0.2.12:5555")
		check.That(t, err == nil && len(found) == 1 && found[0].Name == "host1", "got %v, %v", found, err)

		// Another program replaces our session, and gets its name.
		check.NoError(t, m.Store(t.Context(), string(m.Tree)+"/sys/class/srp_remote_ports/port-2:1/delete", "1"))
		check.NoError(t, m.Store(t.Context(), "srp-mlx5_0-1/add_target", ids+",dest=192.0.2.2:5555,initiator_ext=9"))
		all, err = m.Host(t).Attached(t.Context())
		check.That(t, err == nil && all[2].Name == "host2" && !all[2].Ours, "got %+v, %v", all, err)
	})
}

// Every later release must read this.
func TestRecordOfVersion1(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.Login(t, fakehost.Stated, resolve.Options{}, "via=mlx5_0:1")
		records, err := filepath.Glob(string(m.Tree) + "/run/srpinit/kernel/host0.*.json")
		check.NoError(t, err)
		const record = `{"version":1,"dest":"","initiator_ext":"0","initiator_id":"aa","target_id":"bb",
			"timers":{"reconnect_delay":-1,"fast_io_fail_tmo":-2,"dev_loss_tmo":70}}`
		check.NoError(t, os.WriteFile(records[0], []byte(record), 0o600))
		attached, _ := m.Login(t, fakehost.Stated, resolve.Options{}, "via=mlx5_0:1")
		check.That(t, attached[0].Ours && attached[0].Initiator == "aa" && attached[0].Target == "bb", "got %+v", attached)
		check.Equal(t, timers(m, "host0"), "off off 70")
	})
}

func TestLinesFollowTheLoadedModule(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		targets, _ := m.Host(t).Resolver.Scan(t.Context())
		const want = "id_ext=0000000000000A01,ioc_guid=0000000000000a00," +
			"dgid=fe800000000000000000000000000033,pkey=ffff,service_id=0000000000000a02"
		check.Equal(t, m.Host(t).Kernel.AddTargetLine(targets[0]), want)
		check.NoError(t, m.Put("sys/module/ib_srp/parameters", "use_imm_data Y", "max_imm_data 8192"))
		check.Equal(t, m.Host(t).Kernel.AddTargetLine(targets[0]), want+",max_it_iu_size=4148")
	}, fakehost.Left)
}

func TestLocalPortsSpreadOverTargetPorts(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		attached, _ := m.Login(t, fakehost.Controller, resolve.Options{}, "initiator_ext=none")
		check.That(t, len(attached) == 2 && attached[0].Address != attached[1].Address, "got %v", attached)
	}, fakehost.Left, fakehost.Right)
}

func TestTwoSessionsOnOneCableAreOnePath(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.Login(t, fakehost.Stated, resolve.Options{}, "via=mlx5_0:1", "kernel.dev_loss_tmo=900")
		m.Login(t, fakehost.Stated, resolve.Options{}, "via=mlx5_0:1", "initiator_ext=7")
		m.Login(t, fakehost.Stated, resolve.Options{}, "via=mlx5_0:1", "kernel.reconnect_delay=3")
		all, _ := m.Host(t).Attached(t.Context())
		join(t, m, all...)
		check.Equal(t, timers(m, "host0")+", "+timers(m, "host1"), "3 600 900, 5 600 off")
		check.That(t, strings.Contains(m.Log.String(), "attached twice"), "got %s", &m.Log)
	})
}

func TestWhatMayHideAPathFailsRequireAll(t *testing.T) {
	for _, target := range []string{fakehost.Controller, fakehost.Stated} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			m.SetPort(t, 2, "state 2: INIT")
			attached, failures := m.Login(t, target, resolve.Options{})
			check.That(t, len(attached) == 1 && len(failures) == 0 && strings.Contains(m.Log.String(), "no subnet manager"),
				"got %v and %s", failures, &m.Log)
			_, failures = m.Login(t, target, resolve.Options{RequireAll: true})
			check.ErrorIs(t, failures[0], umad.ErrNoSM)
		}, fakehost.Left)
	}
}

func TestPortOutsideThePartition(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		_, failures := m.Login(t, fakehost.Stated+",pkey=8005", resolve.Options{})
		fakehost.WantFailure(t, failures[0], errcode.NotFound, "is not in partition 8005")
	})
}

func TestMessagesAreFittedToTheModule(t *testing.T) {
	for want, parameters := range map[string][]string{
		",cmd_sg_entries=58,max_it_iu_size=996": {"cmd_sg_entries 255", "use_imm_data N"},
		",max_it_iu_size=996":                   {"cmd_sg_entries 12", "use_imm_data Y"},
		",cmd_sg_entries=58":                    {"cmd_sg_entries 255"},
	} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			check.NoError(t, m.Put("sys/module/ib_srp/parameters", parameters...))
			m.Login(t, fakehost.Stated, resolve.Options{}, "via=mlx5_0:1", "message_size=996")
			m.WantLines(t, fakehost.Line(1, "33", "ffff", want))
		})
	}
}

func TestLoginNamesAMissingLUN(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		attached, failures := m.Login(t, fakehost.Stated, resolve.Options{LUNs: []uint64{1, 7}}, fakehost.OnePort)
		check.That(t, len(attached) == 1 && len(attached[0].Disks) == 1, "got %v", attached)
		check.That(t, len(failures) == 1, "got the failures %v", failures)
		fakehost.WantFailure(t, failures[0], errcode.NotFound, "no disk at LUN 7")
	}, fakehost.Left)
}
