package errcode

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// Hints that several packages give after a timeout.
const (
	// CheckPeer is for a RoCE target that does not answer.
	CheckPeer = "Check the address, that the target is up with RoCEv2 on that interface, " +
		"and that no firewall drops UDP port 4791."
	// StateIDs is for a target that would have to be discovered over iWARP.
	StateIDs = "iWARP has no discovery, so name the target as id_ext=HEX,ioc_guid=HEX,dest=HOST:PORT. " +
		"On a Linux target, both IDs are in /sys/module/ib_srpt/parameters/srpt_service_guid."
	// CheckSM is for a subnet manager that does not answer.
	CheckSM = "Check that the subnet manager runs and is not overloaded; sminfo shows it."
	// CheckMTU is for a session that hangs or ends at its first large packet.
	CheckMTU = "If the target's link has a smaller MTU than the local port, try --set path.mtu=1024. " +
		"Otherwise see the target's log."

	// checkTarget is for a timeout whose fabric is not known.
	checkTarget = "Check that the target is up; `srpinit doctor` shows how far it can be reached."
	moreTime    = " --timeout allows more time."
)

// OnRoCE replaces the general hint of a timeout with [CheckPeer]. It returns any other error as it is.
func OnRoCE(err error) error { return OnFabric(err, CheckPeer) }

// OnFabric replaces the general hint of a timeout with one that fits a fabric. It returns any other error as it is.
func OnFabric(err error, check string) error {
	code, hint := Classify(err)
	if rest, general := strings.CutPrefix(hint, checkTarget); general {
		return Wrap(code, err, check+rest)
	}
	return err
}

// AddHint gives err a further hint, after the one that it has.
func AddHint(err error, more string) error {
	code, hint := Classify(err)
	if err == nil || strings.Contains(hint, more) {
		return err
	}
	return Wrap(code, err, strings.TrimSpace(hint+" "+more))
}

// OnTimeout replaces the hint of any timeout. It returns any other error as it is.
func OnTimeout(err error, hint string) error {
	if Of(err) != TimedOut {
		return err
	}
	if errors.Is(err, ErrDeadline) {
		hint += moreTime
	}
	return Wrap(TimedOut, err, hint)
}

// SuspectMTU gives [CheckMTU] to the error of a session that has timed out or been disconnected.
// path.mtu does nothing on an adapter, so there it only points to the links.
func SuspectMTU(err error, onAdapter bool) error {
	hint := CheckMTU
	if onAdapter {
		hint = "See the target's log. On Ethernet, check that both ends and the switches have the same MTU."
	}
	code := Of(err)
	if code == TimedOut || errors.Is(err, connection.ErrDisconnected) {
		return Wrap(code, err, hint)
	}
	return err
}

// NeedsRoot explains a lack of permission for the kernel's devices and files.
func NeedsRoot(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return Wrap(Failed, err, "The kernel's RDMA ports and sessions need root.")
	}
	return err
}

// WithChannels adds the number of channels that a login asks for to the hint, if the target is out of connections.
func WithChannels(err error, channels int) error {
	rej, ok := errors.AsType[*connection.RejectError](err)
	switch {
	case !ok || rej.Reason != ib.RejectNoResources && rej.Reason != ib.RejectNoQP:
		return err
	case channels == 1:
		return Wrap(Refused, err, Hint(rej)+" This login asks for only 1 channel.")
	}
	return Wrap(Refused, err, fmt.Sprintf("%s This login asks for up to %d channels: try --set kernel.ch_count=%d.",
		Hint(rej), channels, channels/2))
}
