package srp_test

import (
	"bytes"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
)

func TestLogin(t *testing.T) {
	mads := wiretest.MADs(t, wiretest.Session)
	initiator, _ := srp.NewPortID(srp.ClassRev16, 0, 0x505400fffe000003)
	target, _ := srp.NewPortID(srp.ClassRev16, 0x505400fffe000002, 0x505400fffe000002)
	req := srp.LoginReq{
		MaxIULen: 8260, Formats: 6, Immediate: true, ImmediateOffset: 68, Initiator: initiator, Target: target,
	}
	wiretest.Exact(t, mads[0].Data[140+ib.IPHeaderLen:], 56, srp.LoginReqRDMA(req))
	wiretest.Exact(t, mads[1].Data[36:], 52, srp.LoginRsp{
		RequestLimit: 128, MaxITIULen: 8276, MaxTIIULen: 8260, Formats: 6, Immediate: true,
	})
	wiretest.Exact(t, wiretest.MADs(t, wiretest.Rejected)[1].Data[84:], 32,
		srp.LoginRej{Reason: srp.RejectChannelLimit, Formats: 6})

	req.Tag, req.Multichannel = 9, true
	overIB := [64]byte{15: 9, 18: 0x20, 19: 0x44, 25: 6, 26: 0x81, 29: 68}
	copy(overIB[32:], append(initiator[:], target[:]...))
	wiretest.Exact(t, overIB[:], 64, req)
}

func TestServiceName(t *testing.T) {
	for name, want := range map[string]string{
		"SRP.T10:200500A0B8AB12CD": "200500A0B8AB12CD", "SRP.T10:505400fffe000002.x": "505400fffe000002",
		"SRP.T10:": "", "SRP.T10:xyz": "", "0123456789abcdef": "", "VNIC.INFINICON": "",
	} {
		_, digits, ok := srp.ParseServiceName(name)
		check.That(t, digits == want && ok == (want != ""), "%s: got %q, %v", name, digits, ok)
	}
}

func TestLinuxIUsAreReproduced(t *testing.T) {
	formats := make(map[srp.Format]int)
	for i, x := range wiretest.Exchanges(t) {
		var cmd srp.Cmd
		var rsp srp.Rsp
		check.NoError(t, rsp.Parse(x.Response))
		if srp.Type(x.Command[0]) == srp.TypeTskMgmt { // its reserved bytes hold leftovers
			check.That(t, rsp.HasCode && rsp.Code == srp.ResponseOK, "response %d is %+v", i, rsp)
			continue
		}
		check.That(t, bytes.Equal(rsp.Append(nil), x.Response), "response %d:\n%x\n%x", i, rsp.Append(nil), x.Response)
		check.NoError(t, cmd.Parse(x.Command))
		formats[cmd.Format]++
		ours := cmd.Append(nil)
		theirs := bytes.Clone(x.Command)
		theirs[6] = 0 // Linux leaves a count here that only an indirect descriptor uses
		theirs[7] = 0
		check.That(t, bytes.Equal(ours, theirs[:len(ours)]), "command %d:\n%x\n%x", i, ours, theirs[:len(ours)])
		check.Equal(t, rsp.Tag, cmd.Tag)
		if cmd.Format == srp.FormatImmediate {
			check.Equal(t, int(cmd.ImmediateLen), len(x.Command)-68)
		}
	}
	check.That(t, formats[srp.FormatNone] > 0 && formats[srp.FormatDirect] > 0 && formats[srp.FormatImmediate] > 0,
		"formats seen: %v", formats)

	first := wiretest.Exchanges(t)[0]
	wiretest.Golden(t, first.Command, 64, srp.Cmd{
		Tag: 0x0800000000000000, CDB: scsi.Inquiry(36), Format: srp.FormatDirect,
		Buffers: []ib.RETH{{Addr: 0xff1d94723f931200, Key: 0x30c, Len: 36}},
	})
	wiretest.Exact(t, first.Response, 36, srp.Rsp{Tag: 0x0800000000000000, Credits: 1})
}

func TestHandBuiltIUs(t *testing.T) {
	rsp := []byte{0: 0xc1, 4: 0xff, 0xff, 0xff, 0xfe, 15: 7, 18: 0x27, 2, 23: 5, 27: 9, 31: 2, 35: 4, 39: 4, 0xaa, 0xbb}
	wiretest.Exact(t, rsp, len(rsp), srp.Rsp{
		Tag: 7, Credits: -2, Status: 2, Out: -5, In: 9, HasCode: true, Code: 4, Sense: []byte{0xaa, 0xbb},
	})
	rsp[18] = 0 // counts and lengths mean nothing without their flags
	wiretest.Golden(t, rsp, 36, srp.Rsp{Tag: 7, Credits: -2, Status: 2})

	wiretest.Exact(t, []byte{0: 0x81, 7: 3, 15: 8}, 16, srp.CredReq{Tag: 8, Credits: 3})
	wiretest.Exact(t, []byte{0: 0x80, 7: 4, 15: 8}, 16, srp.TLogout{Tag: 8, Reason: srp.LogoutMultichannel})
	wiretest.Exact(t, []byte{0: 0x82, 7: 3, 15: 8, 21: 1, 31: 1, 36: 0x70}, 37, srp.AERReq{
		Tag: 8, Credits: 3, LUN: scsi.NewLUN(1), Sense: []byte{0x70},
	})

	indirect := []byte{0: 2, 5: 0x20, 2, 63: 32, 67: 3, 75: 1, 79: 2, 83: 1, 91: 3, 95: 4, 99: 2}
	wiretest.Exact(t, indirect, len(indirect), srp.Cmd{
		Out: true, Format: srp.FormatIndirect, Buffers: []ib.RETH{{Addr: 1, Key: 2, Len: 1}, {Addr: 3, Key: 4, Len: 2}},
	})
	indirect[63] = 48
	check.ErrorIs(t, new(srp.Cmd).Parse(indirect), wire.ErrMalformed)
}

func FuzzIU(f *testing.F) {
	for _, x := range wiretest.Exchanges(f) {
		f.Add(x.Command[:min(len(x.Command), 128)])
		f.Add(x.Response)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		_, _, _ = srp.Peek(b)
		srp.ParseServiceName(string(b))
		wiretest.Stable[srp.LoginReq](t, b)
		wiretest.Stable[srp.LoginReqRDMA](t, b)
		wiretest.Stable[srp.LoginRsp](t, b)
		wiretest.Stable[srp.LoginRej](t, b)
		wiretest.Stable[srp.Cmd](t, b)
		wiretest.Stable[srp.Rsp](t, b)
		wiretest.Stable[srp.CredReq](t, b)
		wiretest.Stable[srp.AERReq](t, b)
		wiretest.Stable[srp.TLogout](t, b)
	})
}
