package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/doctor/probe"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/ping"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// checkMTU checks the local interface's MTU. The step passes only once a probe has moved full-size packets.
func (v *visit) checkMTU(ctx context.Context) {
	if v.ports != nil {
		v.skip(StepMTU, "the subnet manager chooses an MTU that both ends support")
		return
	}
	i, _ := localport.InterfaceOf(v.link.Local)
	if v.onAdapter() && v.link.Adapter.IsIWARP() {
		v.skip(StepMTU, "%s has MTU %d, and TCP chooses the size of the packets", i.Name, i.MTU)
		return
	}
	room := i.MTU - ib.LinkOverhead
	if !v.onAdapter() {
		room = min(room, cmp.Or(v.Config.MTU, room))
	}
	mtu := ib.MTUWithin(room)
	if !mtu.Valid() {
		v.fail(StepMTU, errcode.Wrap(errcode.Failed, fmt.Errorf("%s has MTU %d, which is too small for RoCE", i.Name, i.MTU),
			"Raise it to at least 1500."))
		return
	}
	v.skip(StepMTU, "%s has MTU %d, and packets carry up to %d bytes", i.Name, i.MTU, mtu.Bytes())
	if v.inKernel {
		v.ping(ctx, mtu.Bytes())
	}
}

// ping tries the size of the kernel's packets with pings, because a lost command could take a disk offline.
// That can show a fault. It cannot show that there is none, as a switch may treat RoCE differently.
func (v *visit) ping(ctx context.Context, payload int) {
	const hint = "The target's link or a switch probably has a smaller MTU than the local port. " +
		"Give them all the same MTU."
	err := ping.FullSize(ctx, v.link.Local, v.link.Peer, payload)
	switch {
	case err == nil:
		v.skip(StepMTU, "pings of that size are answered; RoCE packets are not tried")
	case errors.Is(err, ping.ErrFragmented):
		v.fail(StepMTU, errcode.Wrap(errcode.Failed, fmt.Errorf("packets carry up to %d bytes, but %w", payload, err), hint))
	case errors.Is(err, ping.ErrLargePingLost): // a firewall may drop only those
		v.warn(StepMTU, errcode.Wrap(errcode.Failed, err, hint))
	default:
		v.skip(StepMTU, "they are not tried: %v", err)
	}
}

// judgePackets completes the step MTU with what a probe has moved.
func (v *visit) judgePackets(found probe.Result) {
	switch {
	case v.byVerbs && (v.ports != nil || v.link.Adapter.IsIWARP()): // checkMTU has said who chooses their size
	case found.FullSize:
		v.pass(StepMTU, "they arrive in both directions")
	default:
		v.skip(StepMTU, "not tried in both directions")
	}
}

func errStalls(a backend.Attachment) error { return fmt.Errorf("%s stalls: %s", a.Name, a.Trouble) }
