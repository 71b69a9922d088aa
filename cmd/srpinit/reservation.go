package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/frontend/nbd"
	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

const namingADisk = `

WHAT is a device, a multipath map, an export's URI or a WWID. It may also be a path, a TARGET or a name from the
config file. If that has several disks, add the LUN, as in srp0/1 or with --lun.`

func (a *app) reservationCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reservation",
		Short: "Show and change a disk's persistent reservation, on all its paths",
		Long: `Show and change a disk's SCSI persistent reservation, with which a cluster fences its hosts.

Each host registers a key of its own, and one takes the reservation. Then only registered hosts can write. To fence
a host, another preempts its key. These commands act on all paths of a disk, whatever its frontend.`,
		Example: `  srpinit reservation register /dev/ublkb0 --key 0xa1
  srpinit reservation reserve /dev/ublkb0
  srpinit reservation preempt /dev/ublkb0 --victim 0xb2`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }, // so an unknown action is bad usage
	}
	var r reservation.Request
	show := a.reservationAction(reservation.Show, &r, "Print the keys, the reservation and this host's paths",
		"Print the registered keys, the reservation, and which of this host's paths are registered. It changes nothing.")
	register := a.reservationAction(reservation.Register, &r, "Register this host's key on every path",
		`Register this host's key on every path that is up. Each host needs a key of its own.

A userspace session registers its other paths when they return, unless the host has been fenced. For a kernel session,
run the command again. After a fencing, it refuses without --force.`)
	unregister := a.reservationAction(reservation.Unregister, &r, "Remove this host's key from every path",
		"Remove this host's key from every path, even those that are down. That ends a reservation that only it holds.")
	reserve := a.reservationAction(reservation.Reserve, &r, "Take the reservation",
		"Take the reservation, unless another host holds it. By default, all hosts can read and registered ones can write.")
	release := a.reservationAction(reservation.Release, &r, "End this host's reservation",
		"End this host's reservation. The keys stay.")
	preempt := a.reservationAction(reservation.Preempt, &r, "Fence another host",
		"Remove another host's key, and abort its commands. If it holds the reservation, this host gets that.")
	wipe := a.reservationAction(reservation.Clear, &r, "Remove the reservation and the keys of all hosts",
		"Remove the reservation and the keys of all hosts. Every host can then write, also one that was fenced.")
	cmd.AddCommand(show, register, unregister, reserve, release, preempt, wipe)

	for _, c := range []*cobra.Command{register, unregister, reserve, release, preempt, wipe} {
		parsedFlag(c.Flags(), &r.Key, reservation.ParseKey, "key",
			"this host's key, in `HEX` (default: the one that it has registered)")
	}
	for _, c := range []*cobra.Command{reserve, preempt} {
		parsedFlag(c.Flags(), &r.Type, reservation.ParseType, "type",
			"reservation `TYPE`, by name or number (default: the present one, or 5, write-exclusive-registrants-only)")
	}
	register.Flags().BoolVar(&r.Persist, "aptpl", false, "have the target keep all registrations through a power loss")
	register.Flags().BoolVar(&r.Force, "force", false, "register even if this host has been fenced")
	parsedFlag(preempt.Flags(), &r.Victim, func(text string) (scsi.ReservationKey, error) {
		if r.Victim != 0 { // to take the last would leave a host unfenced
			return 0, errors.New("preempt one key at a time")
		}
		return reservation.ParseKey(text)
	}, "victim", "the key to remove, in `HEX`")
	preempt.Flags().BoolVar(&r.Abort, "abort", true, "abort the commands that the other host has sent")
	return cmd
}

// reservationAction returns the subcommand for an action. Its flags fill the rest of r in.
func (a *app) reservationAction(action reservation.Action, r *reservation.Request, short, long string) *cobra.Command {
	var o resolve.Options
	cmd := &cobra.Command{
		Use: string(action) + " WHAT", Short: short, Long: long + namingADisk,
		Args: func(_ *cobra.Command, args []string) error {
			switch {
			case len(args) > 1 && action == reservation.Preempt:
				return errors.New("name one disk, and give the other host's key with --victim")
			case len(args) > 1 && action != reservation.Show:
				return errors.New("name one disk, and give a key with --key")
			case len(args) != 1:
				return errors.New("name one disk")
			case action == reservation.Preempt && r.Victim == 0:
				return errors.New("name the other host's key with --victim")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			r.Action = action
			a.cfg.Via = "" // the paths on every local port count
			return a.withHost(cmd.Context(), func(ctx context.Context, host *attach.Host) error {
				return a.runReservation(ctx, host, args[0], o, *r)
			})
		},
	}
	cmd.Flags().String("timeout", "90s", "give up after this `DURATION`")
	addIDExtFlag(cmd.Flags(), &o)
	addLUNFlag(cmd.Flags(), &o, "the disk's LUN `NUMBER`, if WHAT has several")
	return cmd
}

func (a *app) runReservation(
	ctx context.Context, host *attach.Host, what string, o resolve.Options, r reservation.Request,
) error {
	what, err := nameExport(ctx, host, what)
	if err != nil {
		return err
	}
	what, luns, err := host.ParseDisk(what, o.LUNs)
	if err != nil {
		return err
	}
	chosen, failures, err := a.choose(ctx, host, []string{what}, o)
	if err != nil {
		return err
	}
	if len(chosen) == 0 {
		return errors.Join(failures...)
	}
	all, _ := host.Kernel.List(ctx) // as choose has
	paths, err := host.OneDisk(chosen, all, what, luns)
	if err != nil {
		return err
	}
	status, err := host.Reservation(ctx, paths, r)
	if err != nil {
		return err
	}
	a.warnOfGaps(r.Action, status, paths[0].Frontend)
	return a.print(describeReservation(paths[0].Disks[0].WWID, status))
}

// nameExport turns an export's URI, as status prints it, into PATH/LUN. It returns any other name as it is.
func nameExport(ctx context.Context, host *attach.Host, what string) (string, error) {
	uri := strings.TrimSpace(what)
	if !strings.HasPrefix(uri, "nbd+unix:") {
		return what, nil
	}
	all, err := host.Attached(ctx)
	for _, s := range all {
		for _, d := range s.Disks {
			if d.Export != "" && nbd.URI(d.Export, s.Socket) == uri {
				return fmt.Sprintf("%s/%d", s.Name, d.Number), nil
			}
		}
	}
	if err != nil {
		return "", err
	}
	return "", backend.NotAttached(uri)
}
