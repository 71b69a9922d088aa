package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/inprocess"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/bytesize"
	"github.com/srpinit/srpinit/internal/target"
)

const demoSize = 16 << 20

type demoResult struct {
	Address       string `json:"address"`
	IOCGUID       string `json:"ioc_guid"`
	InitiatorID   string `json:"initiator_id"`
	WWID          string `json:"wwid"`
	BytesVerified int64  `json:"bytes_verified"`
}

func (r demoResult) writeText(w io.Writer) {
	fmt.Fprintf(w, `Started	the embedded target on %s
Discovered	controller %s
Logged in	as initiator %s
Wrote	%s of random data to LUN 0 (%s), and flushed
Verified	that it reads back, and that the target's file holds it

To keep a disk and use it:
  truncate -s 1G disk.img
  srpinit target --listen 127.0.0.1:5555 disk.img &
  srpinit login 127.0.0.1:5555 --frontend socket --socket disk.sock --foreground &
  nbdinfo 'nbd+unix:///0?socket=disk.sock'
`, r.Address, r.IOCGUID, r.InitiatorID, bytesize.Format(r.BytesVerified), r.WWID)
}

func (a *app) demoCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Try srpinit against its embedded target, without root or hardware",
		Long: `Try srpinit without root, hardware or a target of your own.

Demo starts the embedded target on loopback, discovers it, and logs in. It then writes random data to a LUN
and checks that the data reads back.`,
		Example: "  srpinit demo",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return a.demo(cmd.Context()) },
	}
	a.addTraceFlag(cmd.Flags())
	return cmd
}

func (a *app) demo(ctx context.Context) error {
	if a.cfg.LogLevel == zerolog.InfoLevel { // the result tells the same story
		a.log = a.log.Level(zerolog.WarnLevel)
	}
	a.cfg.Via = "" // the demo stays on loopback, whatever the environment says
	file, err := os.CreateTemp("", "srpinit-demo-")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	if err := errors.Join(file.Truncate(demoSize), file.Close()); err != nil {
		return err
	}
	addr, err := roce.Source(netip.AddrFrom4([4]byte{127, 0, 0, 1})) // one that no other target has
	if err != nil {
		return err
	}
	flags := targetFlags{listen: netip.AddrPortFrom(addr, target.DefaultPort)}
	return a.withTarget(flags, []string{file.Name()}, func(t targetResult) error {
		targets, err := resolve.ParseTargets([]string{t.Address})
		if err != nil {
			return err
		}
		use := func(sessions []*user.Session, failures []error) error {
			if len(failures) > 0 {
				return reported{failures[0]}
			}
			s := sessions[0]
			info, at := s.Disks[0].Info(), s.Attachment()
			if err := roundTrip(s.Disks[0], file.Name()); err != nil {
				return err
			}
			return a.print(demoResult{at.Address, at.IOCGUID.String(), at.Initiator, info.WWID, info.Size})
		}
		return a.withSessions(ctx, targets, inprocess.Options{}, use)
	})
}

// roundTrip fills disk, and checks both what it reads back and the file behind it.
func roundTrip(disk *user.Disk, file string) error {
	written, read := make([]byte, disk.Info().Size), make([]byte, disk.Info().Size)
	_, _ = rand.Read(written) // it never fails
	if _, err := disk.WriteAt(written, 0); err != nil {
		return err
	}
	if err := disk.Sync(); err != nil {
		return err
	}
	if _, err := disk.ReadAt(read, 0); err != nil {
		return err
	}
	stored, err := os.ReadFile(file)
	if err == nil && (!bytes.Equal(read, written) || !bytes.Equal(stored, written)) {
		return errors.New("the data differs from what was written")
	}
	return err
}
