package reservation

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Our choices.
const (
	// commandTime is how long a path has to answer before the next one is tried.
	commandTime = 10 * time.Second
	// maxSends allows for the unit attentions that may be queued in front of a command.
	maxSends  = 12
	busyPause = 50 * time.Millisecond
	// firstAnswerLen has room for 127 keys.
	firstAnswerLen = 1024
)

// refusalError is an answer other than GOOD.
type refusalError struct{ Reply }

func (e *refusalError) Error() string {
	if e.Status == scsi.CheckCondition {
		return fmt.Sprintf("the target answers %v, %v", e.Sense.Key, e.Sense.Code)
	}
	return fmt.Sprintf("the target answers %v", e.Status)
}

// refusal returns the answer in err, which is GOOD if there is none.
func refusal(err error) Reply {
	if e, ok := errors.AsType[*refusalError](err); ok {
		return e.Reply
	}
	return Reply{}
}

func isRefusal(err error) bool { return refusal(err).Status != scsi.Good }

func isConflict(err error) bool { return refusal(err).Status == scsi.ReservationConflict }

// isAbsence reports whether err only says that a path cannot be used now.
func isAbsence(err error) bool {
	return errors.Is(err, ErrNotSent) || errors.Is(err, errOtherChannel) || refusal(err).Sense.Key == scsi.NotReady
}

// send runs a command. It repeats only one that the target says it has not run.
func (p Path) send(ctx context.Context, cdb scsi.CDB, out []byte) ([]byte, error) {
	ctx, cancel := errcode.WithTimeout(ctx, commandTime)
	defer cancel()
	var reply Reply
	for range maxSends {
		var err error
		reply, err = p.Send(ctx, cdb, out)
		switch {
		case err != nil:
			return nil, fmt.Errorf("path %v: %w", p, err)
		case reply.Status == scsi.Good:
			return reply.Data, nil
		case reply.Status == scsi.Busy, reply.Status == scsi.TaskSetFull:
			ctxtime.Sleep(ctx, busyPause)
			continue
		case reply.Sense.Key == scsi.UnitAttention:
			continue
		}
		break
	}
	return nil, errcode.Wrap(errcode.Refused, fmt.Errorf("path %v: %w", p, &refusalError{reply}), hintFor(cdb, reply))
}

func hintFor(cdb scsi.CDB, r Reply) string {
	switch {
	case r.Sense.Code == scsi.InvalidOpcode:
		return "The disk has no persistent reservations."
	case r.Sense.Code == scsi.CommunicationFailure && cdb.Opcode() == scsi.OpReserveOut:
		return "Linux's target answers so if it cannot save registrations. " +
			"Make the directory pr in the one that /sys/kernel/config/target/dbroot names there."
	}
	return ""
}

// in runs a PERSISTENT RESERVE IN, and parses its whole answer.
func (p Path) in(ctx context.Context, action uint8, parse func([]byte) error) error {
	data, err := p.send(ctx, scsi.ReserveIn(action, firstAnswerLen), nil)
	if err == nil && scsi.ReserveInLen(data) > firstAnswerLen {
		data, err = p.send(ctx, scsi.ReserveIn(action, math.MaxUint16), nil)
	}
	if err != nil {
		return err
	}
	return parse(data)
}

// out runs a PERSISTENT RESERVE OUT.
func (p Path) out(ctx context.Context, action uint8, t scsi.ReservationType, list scsi.ReserveParameters) error {
	_, err := p.send(ctx, scsi.ReserveOut(action, t), list.Append(nil))
	return err
}

// located is a path and its I_T nexus. Paths to two addresses of one target port are the same nexus.
type located struct {
	Path
	nexus string
}

// locate asks the target which of its ports p leads to. If that does not tell, p counts as a nexus of its own.
func (p Path) locate(ctx context.Context) (located, error) {
	data, err := p.send(ctx, scsi.InquiryVPD(scsi.PageIdentification, firstAnswerLen), nil)
	if err != nil && refusal(err).Sense.Key != scsi.IllegalRequest {
		return located{}, err
	}
	var page scsi.VPD
	_ = page.Parse(data) // which leaves it empty
	port := scsi.ParseTargetPort(page.Body)
	if port.Relative == 0 {
		return located{p, p.ID()}, nil
	}
	return located{p, fmt.Sprintf("%s#%d", p.Unit, port.Relative)}, nil
}

// keyList is an answer to READ KEYS.
type keyList struct{ scsi.RegisteredKeys }

// count returns how many registrations have a key.
func (l keyList) count(key scsi.ReservationKey) (n int) {
	for _, k := range l.Keys {
		if k == key {
			n++
		}
	}
	return n
}

var errNoPath = errcode.Wrap(errcode.TimedOut, errors.New("no path to the disk is up"), "`srpinit status` shows why.")

// onAny calls try for one path after another until it works. Otherwise it returns the most telling failure.
func onAny(paths []Path, try func(Path) error) error {
	var failure error
	for _, p := range paths {
		if !p.Up {
			continue
		}
		err := try(p)
		if err == nil {
			return nil
		}
		if failure == nil || isAbsence(failure) {
			failure = err
		}
	}
	if failure == nil || errors.Is(failure, ErrNotSent) {
		return errNoPath
	}
	return failure
}

func readKeys(ctx context.Context, paths ...Path) (keys keyList, err error) {
	err = onAny(paths, func(p Path) error { return p.in(ctx, scsi.ActionReadKeys, keys.Parse) })
	return keys, err
}

func readReservation(ctx context.Context, paths ...Path) (held scsi.Reservation, err error) {
	err = onAny(paths, func(p Path) error { return p.in(ctx, scsi.ActionReadReservation, held.Parse) })
	return held, err
}

// changeKey runs one of the two REGISTER actions on a path.
//
// The last of those decides for all hosts whether the target keeps registrations through a power loss.
// So it keeps that on if it is.
func (o *operation) changeKey(ctx context.Context, p Path, action uint8, from, to scsi.ReservationKey) error {
	if !o.persist && !o.askedPersist {
		data, err := p.send(ctx, scsi.ReserveIn(scsi.ActionReportCapabilities, scsi.ReserveCapabilitiesLen), nil)
		if err != nil && refusal(err).Sense.Key != scsi.IllegalRequest { // which an old target answers
			return err
		}
		var capabilities scsi.ReserveCapabilities
		o.persist = capabilities.Parse(data) == nil && capabilities.Persists
		o.askedPersist = true
	}
	list := scsi.ReserveParameters{Key: from, ActionKey: to}
	if o.persist {
		list.Flags = scsi.RegisterPersistently
	}
	return p.out(ctx, action, 0, list)
}

// prove succeeds only if a path is registered with our key. It registers nothing, but raises the generation.
func (o *operation) prove(ctx context.Context, p Path) error {
	return o.changeKey(ctx, p, scsi.ActionRegister, o.Key, o.Key)
}
