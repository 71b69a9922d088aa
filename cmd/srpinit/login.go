package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/bytesize"
	"github.com/srpinit/srpinit/internal/nbd"
)

type loginResult struct {
	Sessions []sessionJSON `json:"sessions"`
	Failures []failureJSON `json:"failures"`
}

type sessionJSON struct {
	Address     string     `json:"address"`
	IOCGUID     string     `json:"ioc_guid"`
	IDExt       string     `json:"id_ext"`
	InitiatorID string     `json:"initiator_id"`
	TargetID    string     `json:"target_id"`
	QueueDepth  int        `json:"queue_depth"`
	LUNs        []diskJSON `json:"luns"`
}

type diskJSON struct {
	LUN       uint64 `json:"lun"`
	Size      int64  `json:"size"`
	BlockSize int    `json:"block_size"`
	WWID      string `json:"wwid"`
	Vendor    string `json:"vendor"`
	Product   string `json:"product"`
	ReadOnly  bool   `json:"read_only"`
	Export    string `json:"export"`
	URI       string `json:"uri"`
}

func (r loginResult) writeText(w io.Writer) {
	for _, s := range r.Sessions {
		fmt.Fprintf(w, "Logged in to %s (id_ext %s) as initiator %s, queue depth %d.\n", s.Address, s.IDExt, s.InitiatorID, s.QueueDepth)
		fmt.Fprintln(w, "LUN\tSIZE\tBLOCK\tMODE\tWWID\tURI")
		for _, d := range s.LUNs {
			mode := "rw"
			if d.ReadOnly {
				mode = "ro"
			}
			fmt.Fprintf(w, "%d\t%s\t%d\t%s\t%s\t%s\n", d.LUN, bytesize.Format(d.Size), d.BlockSize, mode, cmp.Or(d.WWID, "-"), d.URI)
		}
	}
}

type loginFlags struct {
	attach.Options
	frontend, socket                 string
	foreground, readOnly, requireAll bool
}

func (a *app) loginCommand() *cobra.Command {
	var f loginFlags
	cmd := &cobra.Command{
		Use:   "login TARGET...",
		Short: "Log in, and serve the LUNs over NBD on a unix socket",
		Long: `Login opens a session to every SRP service of each TARGET, and serves each LUN as the NBD export
named by its number. It succeeds if any service connects, and names those that do not.
On SIGINT, SIGTERM or SIGHUP it finishes the requests in flight, flushes and logs out.

TARGET is HOST:PORT, an add_target line or an iPXE ib_srp: root path.`,
		Example: `  srpinit login 192.0.2.2:5555 --frontend socket --socket disk.sock --foreground
  nbdcopy image 'nbd+unix:///0?socket=disk.sock'`,
		Args: needs("a TARGET, such as 192.0.2.2:5555"),
		RunE: func(cmd *cobra.Command, args []string) error { return a.login(cmd.Context(), args, &f) },
	}
	flags := cmd.Flags()
	addLoginFlags(flags, &f.Options)
	flags.StringVar(&f.frontend, "frontend", "auto", "`KIND` of disk to make; only socket is supported yet, and --socket implies it")
	flags.StringVar(&f.socket, "socket", "", "`PATH` of the NBD socket, which only its owner can use")
	flags.BoolVar(&f.foreground, "foreground", false, "serve from this process until interrupted (required)")
	flags.BoolVar(&f.readOnly, "read-only", false, "refuse writes")
	flags.BoolVar(&f.requireAll, "require-all", false, "log out again and exit 7 unless everything named is attached")
	return cmd
}

func (f *loginFlags) check() error {
	const next = "Use --frontend socket --socket PATH --foreground."
	switch kind := strings.ToLower(f.frontend); {
	case slices.Contains([]string{"kernel", "ublk", "nbd"}, kind):
		return badInput(fmt.Errorf("the %s frontend is not supported yet", kind), next)
	case kind != "socket" && kind != "auto":
		return badInput(fmt.Errorf("--frontend %.64q is not auto, kernel, ublk, nbd or socket", f.frontend), next)
	case f.socket == "":
		return badInput(errors.New("--socket is missing, and a socket is the only frontend yet"), next)
	case !f.foreground:
		return badInput(errors.New("--foreground is missing, and there is no background service yet"), next)
	}
	return nil
}

func (a *app) login(ctx context.Context, args []string, f *loginFlags) error {
	targets, err := parseTargets(args)
	if err = cmp.Or(err, f.check()); err != nil {
		return err
	}
	// The socket comes first: a login may evict another session, so it must not be in vain.
	listener, err := nbd.Listen(ctx, f.socket)
	if errors.Is(err, nbd.ErrPath) {
		return badInput(err, "Choose another --socket.")
	} else if err != nil {
		return err
	}
	defer listener.Close()

	return a.withSessions(ctx, targets, f.Options, func(sessions []*attach.Session, failures []error) error {
		r := loginResult{Sessions: []sessionJSON{}, Failures: describeFailures(failures)}
		switch {
		case len(sessions) == 0:
			return cmp.Or[error](a.print(r), reported{failures[0]})
		case f.requireAll && len(failures) > 0:
			return cmp.Or(a.print(r), attach.Fail(attach.Partial, errors.New("not everything could be attached, so --require-all logs out again"), ""))
		}
		exports := attach.NewExports(sessions, f.readOnly)
		for _, s := range sessions {
			r.Sessions = append(r.Sessions, describeSession(s, exports, f.socket))
		}
		if err := a.print(r); err != nil {
			return err
		}
		a.log.Info().Str("socket", f.socket).Msg("serving until interrupted")
		return exports.Serve(ctx, listener, a.log)
	})
}

func describeSession(s *attach.Session, exports *attach.Exports, socket string) sessionJSON {
	described := sessionJSON{
		Address: s.Address, IOCGUID: s.Entry.IOCGUID.String(), IDExt: s.Entry.IDExt.String(),
		InitiatorID: s.Initiator.String(), TargetID: s.Target.String(), QueueDepth: s.Depth(),
	}
	for _, l := range s.Disks {
		info, export := l.Info(), exports.Of(l)
		described.LUNs = append(described.LUNs, diskJSON{
			LUN: info.Number, Size: info.Size, BlockSize: info.BlockSize, WWID: info.WWID, Vendor: info.Vendor, Product: info.Product,
			ReadOnly: export.ReadOnly, Export: export.Names[0], URI: nbd.URI(export.Names[0], socket),
		})
	}
	return described
}
