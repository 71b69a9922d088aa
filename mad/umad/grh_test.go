package umad

import (
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// The offsets in ib_user_mad.h.
const grhOffset, gidOffset = 32, 36

// virtualFunction refuses a packet without a GRH, as the kernel does on a port that requires one.
type virtualFunction struct {
	device
	refused int
}

func (v *virtualFunction) Write(b []byte) (int, error) {
	if b[grhOffset] == 0 {
		v.refused++
		return 0, unix.EINVAL
	}
	v.writes = append(v.writes, b)
	return len(b), nil
}

func gid(text string) mad.GID { return netip.MustParseAddr(text).As16() }

func TestPortThatRequiresAGRH(t *testing.T) {
	p, _ := newPort()
	v := new(virtualFunction)
	p.device = v
	p.gid = gid("fec0:0:0:7:2:c903:0:11")
	sa := mad.Addr{LID: 1, QPN: 1, PKey: 0xffff}
	target := mad.Addr{LID: 3, GID: gid("fec0:0:0:7:2:c903:0:33"), QPN: 1, PKey: 0xffff}
	request := (&ib.MAD{Class: ib.ClassSA, Version: ib.VersionSA, Method: ib.MethodGet, TID: 1}).Append(nil)

	check.NoError(t, p.Send(sa, request, time.Second))
	check.NoError(t, p.Send(sa, request, 0)) // as an RMPP ACK is
	check.NoError(t, p.Send(target, query, time.Second))
	check.Equal(t, v.refused, 1)
	for i, want := range []mad.GID{gid("fec0:0:0:7:200::2"), gid("fec0:0:0:7:200::2"), target.GID} {
		check.Equal(t, mad.GID(v.writes[i][gidOffset:]), want)
	}
	check.Equal(t, v.writes[2][29], 3) // the LID still routes it
	check.ErrorHas(t, p.Send(mad.Addr{LID: 4, PKey: 0xffff}, query, 0), "the GID of LID 4 is not known")
}

func TestAnotherEINVALAddsNoGRH(t *testing.T) {
	p, d := newPort()
	d.pending = true
	check.ErrorIs(t, p.Send(peer, query, 0), unix.EINVAL)
	d.pending = false
	check.NoError(t, p.Send(peer, query, 0))
	check.Equal(t, d.writes[0][grhOffset], 0)
}
