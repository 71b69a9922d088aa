package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/reservation"
)

// Reservation runs a request on a disk of the session with a name.
func (c Client) Reservation(
	ctx context.Context, name string, d backend.Disk, r reservation.Request,
) (reservation.Status, error) {
	request := api.Request{
		Operation: api.OpReservation, Name: name, LUNs: []uint64{d.Number},
		Reservation: new(convert.EncodeReservationRequest(d.WWID, r)),
	}
	call := c.callWithoutRepeat
	if r.Action == reservation.Show {
		call = c.callOrStart
	}
	answer, err := call(ctx, request)
	switch {
	case err != nil:
		return reservation.Status{}, err
	case answer.Reservation == nil:
		return reservation.Status{}, cmp.Or(explainOldDaemon(joinFailures(answer)), errProtocol)
	}
	return convert.DecodeReservationStatus(*answer.Reservation), nil
}

// callWithoutRepeat starts the daemon if need be, and sends a request to it, but not to a successor.
func (c Client) callWithoutRepeat(ctx context.Context, r api.Request) (api.Response, error) {
	if _, err := c.callOrStart(ctx, api.Request{Operation: api.OpAttached}); err != nil {
		return api.Response{}, err
	}
	answer, err := c.callOnce(ctx, r)
	if errors.Is(err, errNotRunning) {
		err = fmt.Errorf("the daemon has ended, and may have run the command: %w", err)
		return answer, errcode.Wrap(errcode.Failed, err, "`srpinit reservation show` tells.")
	}
	return answer, err
}
