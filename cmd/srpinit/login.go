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

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/nbd"
)

type loginResult struct{ sessionsResult }

func (r loginResult) writeText(w io.Writer) {
	for _, s := range r.Sessions {
		verb, path := "Logged", ""
		if s.Reused {
			verb = "Already logged"
		}
		if s.Path != "" {
			path = fmt.Sprintf(", path %s on %s", s.Path, s.Port)
		}
		fmt.Fprintf(w, "%s in to %s%s, queue depth %d%s.\n", verb, s.target(), s.initiator(), s.QueueDepth, path)
		s.writeDisks(w)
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
		Short: "Log in, and attach the LUNs",
		Long: `Login opens sessions to every SRP service of each TARGET. It succeeds if any connects, and names those
that do not. TARGET is an IOC GUID, HOST:PORT, an add_target line or an iPXE ib_srp: root path.

On an InfiniBand or RoCE port that the kernel owns, it hands every path to ib_srp, prints the disks and
returns. What is already attached is reused.

With --socket it needs no adapter, and serves each LUN as the NBD export named by its number. On SIGINT,
SIGTERM or SIGHUP it finishes the requests in flight, flushes and logs out.`,
		Example: `  srpinit login 0002c90300a1b2c0
  srpinit login 192.0.2.2:5555 --frontend socket --socket disk.sock --foreground
  nbdcopy image 'nbd+unix:///0?socket=disk.sock'`,
		Args: needs("a TARGET, such as 192.0.2.2:5555"),
		RunE: func(cmd *cobra.Command, args []string) error { return a.login(cmd.Context(), args, &f) },
	}
	flags := cmd.Flags()
	a.addLoginFlags(flags, &f.Options)
	flags.StringVar(&f.frontend, "frontend", "auto", "`KIND` of disk to make: auto, kernel or socket, which --socket implies")
	flags.StringVar(&f.socket, "socket", "", "`PATH` of the NBD socket, which only its owner can use")
	flags.BoolVar(&f.foreground, "foreground", false, "stay until interrupted, and then log out; a socket needs this")
	flags.BoolVar(&f.readOnly, "read-only", false, "refuse writes")
	flags.BoolVar(&f.requireAll, "require-all", false, "log out again and exit 7 unless everything named is attached")
	return cmd
}

func (f *loginFlags) chooseFrontend() (attach.Frontend, error) {
	const next = "Use --frontend socket --socket PATH --foreground."
	switch kind := attach.Frontend(strings.ToLower(strings.TrimSpace(f.frontend))); {
	case kind == "ublk" || kind == "nbd":
		return "", badInput(fmt.Errorf("the %s frontend is not supported yet", kind), next)
	case kind != attach.Auto && kind != attach.Kernel && kind != attach.Socket:
		return "", badInput(fmt.Errorf("--frontend %.64q is not auto, kernel, ublk, nbd or socket", f.frontend), next)
	case kind != attach.Socket && f.socket == "":
		return kind, nil
	case kind == attach.Kernel:
		return "", badInput(errors.New("the kernel frontend makes block devices, not a socket"), "Leave --socket out.")
	case f.socket == "":
		return "", badInput(errors.New("--socket is missing"), next)
	case !f.foreground:
		return "", badInput(errors.New("--foreground is missing, and there is no background service yet"), next)
	}
	return attach.Socket, nil
}

var errPartial = attach.Fail(attach.Partial, errors.New("not everything could be attached, so --require-all logs out again"), "")

func (a *app) login(ctx context.Context, args []string, f *loginFlags) error {
	targets, err := parseTargets(args)
	frontend, flagErr := f.chooseFrontend()
	switch err = cmp.Or(err, flagErr); {
	case err != nil:
		return err
	case frontend == attach.Socket:
		return a.serveSocket(ctx, targets, f)
	}
	return a.withHost(ctx, func(limited context.Context, host *attach.Host) error {
		attached, failures := host.Attach(limited, targets, f.Options, frontend, f.readOnly)
		a.report(failures...)
		var refusal error
		if f.foreground && slices.ContainsFunc(attached, func(a attach.Attachment) bool { return a.Reused }) {
			refusal = attach.Fail(attach.InUse, errors.New("a path is already attached, and --foreground would log it out"), "Leave --foreground out.")
		} else if f.requireAll && len(attached) > 0 && len(failures) > 0 {
			refusal = errPartial
		}
		if refusal != nil {
			a.report(host.Undo(ctx, attached, true)...)
			return cmp.Or(a.print(loginResult{describeSessions(nil, failures, "")}), refusal)
		}
		if err := a.conclude(loginResult{describeSessions(attached, failures, "")}, len(attached) > 0, failures); err != nil || !f.foreground {
			return err
		}
		a.log.Info().Msg("attached until interrupted")
		<-ctx.Done()
		return errors.Join(host.Undo(ctx, attached, false)...)
	})
}

func (a *app) serveSocket(ctx context.Context, targets []config.Target, f *loginFlags) error {
	// The socket comes first: a login may evict another session, so it must not be in vain.
	listener, err := nbd.Listen(ctx, f.socket)
	if errors.Is(err, nbd.ErrPath) {
		return badInput(err, "Choose another --socket.")
	} else if err != nil {
		return err
	}
	defer listener.Close()

	return a.withSessions(ctx, targets, f.Options, func(sessions []*attach.Session, failures []error) error {
		if f.requireAll && len(sessions) > 0 && len(failures) > 0 {
			return cmp.Or(a.print(loginResult{describeSessions(nil, failures, "")}), errPartial)
		}
		exports := attach.NewExports(sessions, f.readOnly)
		if err := a.conclude(loginResult{describeSessions(exports.Attachments(), failures, f.socket)}, len(sessions) > 0, failures); err != nil {
			return err
		}
		a.log.Info().Str("socket", f.socket).Msg("serving until interrupted")
		return exports.Serve(ctx, listener, a.log)
	})
}
