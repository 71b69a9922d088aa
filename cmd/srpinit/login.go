package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/frontend/socket"
	"github.com/srpinit/srpinit/internal/inprocess"
	"github.com/srpinit/srpinit/internal/resolve"
)

type loginResult struct {
	sessionsResult
	// Undrained is the ports whose drains have ended.
	Undrained []string `json:"undrained,omitempty"`
}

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
	for _, port := range r.Undrained {
		fmt.Fprintf(w, "%s is no longer drained.\n", port)
	}
}

type loginFlags struct {
	resolve.Options
	frontend, socket     string
	foreground, readOnly bool
	join                 bool
	// via is set only by the flag. The same setting in a file ends no drain.
	via string
}

// shapesSessions reports whether the flags ask for more than a drained path may have had.
func (f *loginFlags) shapesSessions() bool {
	return len(f.LUNs) > 0 || f.IDExt != nil || f.readOnly || f.socket != ""
}

func (a *app) loginCommand() *cobra.Command {
	var f loginFlags
	cmd := &cobra.Command{
		Use:   "login TARGET...|PORT",
		Short: "Log in, and attach the LUNs",
		Long: `Log in to targets, and attach their LUNs as disks.

Login opens a session to every SRP service of each TARGET, prints the disks, and returns. It reuses sessions
that are already attached. It succeeds if any session connects, and it names those that do not.

TARGET is one of these:
  - the GUID of a controller
  - the GUID or GID of a target port
  - HOST:PORT
  - an add_target line
  - an iPXE ib_srp: root path
  - by itself, the name of a target in the config file, whose keys then stand in for missing flags

On an InfiniBand, RoCE or iWARP port that the kernel owns, the kernel's ib_srp driver runs every path. Login first
loads the network card's RDMA driver, if it has one. On iWARP, the TARGET must be an add_target line. On other ports,
the srpinit daemon runs the session, and login starts the daemon if necessary. The daemon makes each LUN a
/dev/ublkbN, or a /dev/nbdN if it cannot use ublk. A disk that several TARGETs lead to becomes one device, which
uses all its paths.

With --socket, each LUN is instead an NBD export, named by its LUN number. That needs no root.

In srpinit-verbs, --frontend ublk, --frontend nbd and --socket run the session in userspace on the kernel's ports too.

To end a drain, name the drained PORT, or give it to --via. Its paths come back as they were. Any other login
leaves drained paths out, and says so.`,
		Example: `  srpinit login 192.0.2.2:5555
  srpinit login 0002c90300a1b2c0
  srpinit login 192.0.2.2:5555 --socket disk.sock --foreground`,
		Args: needs("a TARGET, such as 192.0.2.2:5555"),
		RunE: func(cmd *cobra.Command, args []string) error {
			f.via, _ = cmd.Flags().GetString("via") // the flag exists
			named, err := a.takeConfigName(args, &f)
			if err != nil {
				return err
			}
			if named != nil { // a name ends no drain
				args = nil
			}
			return a.login(cmd.Context(), args, named, &f)
		},
		ValidArgsFunction: a.completeDrained,
	}
	flags := cmd.Flags()
	a.addLoginFlags(flags, &f.Options)
	flags.StringVar(&f.frontend, "frontend", "auto",
		"`KIND` of disk to make: auto, kernel, ublk, nbd or socket, which --socket implies")
	flags.StringVar(&f.socket, "socket", "", "`PATH` of the NBD socket, which only its owner can use")
	flags.BoolVar(&f.foreground, "foreground", false,
		"stay until interrupted, and then log out; a socket then needs no daemon")
	flags.BoolVar(&f.readOnly, "read-only", false, "refuse writes")
	flags.BoolVar(&f.join, "join", false,
		"take LUNs with one WWID for one disk, even behind different IOC GUIDs or LUN numbers; never for clones")
	flags.BoolVar(&f.RequireAll, "require-all", false, "log out again and exit 7 unless everything named is attached")
	return cmd
}

func (f *loginFlags) attachOptions() (w backend.AttachOptions, err error) {
	w = backend.AttachOptions{
		Frontend: backend.Frontend(strings.ToLower(strings.TrimSpace(f.frontend))), ReadOnly: f.readOnly,
		Exclusive: f.foreground, Join: f.join,
	}
	switch kind := w.Frontend; {
	case !slices.Contains(backend.Frontends, kind):
		return w, badInput(fmt.Errorf("--frontend %.64q is not auto, kernel, ublk, nbd or socket", f.frontend), "")
	case kind == backend.Socket && f.socket == "":
		return w, badInput(errors.New("--socket is missing"), "Add --socket PATH.")
	case f.socket == "":
		return w, nil
	case kind != backend.Auto && kind != backend.Socket:
		return w, badInput(fmt.Errorf("the %s frontend makes block devices, not a socket", kind), "Leave --socket out.")
	}
	w.Frontend = backend.Socket
	w.Socket, err = filepath.Abs(f.socket)
	return w, err
}

var errPartial = errcode.Wrap(errcode.Partial,
	errors.New("not everything could be attached, so --require-all logs out again"), "")

func inUse(err error) bool {
	return errcode.Of(err) == errcode.InUse
}

// login logs in to args, and to the addresses that a config name stands for.
func (a *app) login(ctx context.Context, args []string, named []config.Target, f *loginFlags) error {
	how, err := f.attachOptions()
	var u undrained
	if f.foreground { // it would log out again, so it ends no drain
		var targetErr error
		u.rest, targetErr = resolve.ParseTargets(args)
		err = cmp.Or(targetErr, err)
	}
	switch {
	case err != nil:
		return err
	case how.Frontend == backend.Socket && f.foreground:
		return a.serveSocket(ctx, append(u.rest, named...), f)
	}
	return a.withHost(ctx, func(limited context.Context, host *attach.Host) error {
		if !f.foreground {
			u, err = undrain(limited, host, args, f)
			if err != nil {
				return err
			}
		}
		u.rest = append(u.rest, named...)
		how = withSocketOfRetired(limited, host, args, f, how)
		attached, failures := host.Attach(limited, u.rest, f.Options, how)
		sessions := u.with(attached)
		failures = slices.Concat(u.failures, failures)
		a.report(failures...)
		var refusal error
		if i := slices.IndexFunc(failures, inUse); f.foreground && i >= 0 {
			refusal = reported{failures[i]}
		} else if f.RequireAll && len(attached) > 0 && len(failures) > 0 {
			refusal = errPartial
		}
		if refusal != nil {
			a.report(host.Rollback(ctx, attached, true)...)
			if err := a.print(loginResult{describeSessions(u.sessions, failures), u.ports}); err != nil {
				return err
			}
			return refusal
		}
		a.suppress(sessions, false)
		host.Kernel.AwaitMaps(limited, sessions)
		result := loginResult{describeSessions(sessions, failures), u.ports}
		if f.RequireAll && len(sessions) > 0 && len(failures) > 0 { // paths that are back from a drain stay
			return a.conclude(result, false, []error{errPartial})
		}
		err := a.conclude(result, len(sessions) > 0 || u.succeeded(), failures)
		if err != nil || !f.foreground {
			return err
		}
		a.log.Info().Msg("attached until interrupted")
		<-ctx.Done()
		return errors.Join(host.Rollback(ctx, attached, false)...)
	})
}

func (a *app) serveSocket(ctx context.Context, targets []config.Target, f *loginFlags) error {
	// The socket comes first: a login may evict another session, so it must not be in vain.
	listener, err := socket.Listen(ctx, f.socket)
	if err != nil {
		return err
	}
	defer listener.Close()

	use := func(sessions []*user.Session, failures []error) error {
		if f.RequireAll && len(sessions) > 0 && len(failures) > 0 {
			if err := a.print(loginResult{sessionsResult: describeSessions(nil, failures)}); err != nil {
				return err
			}
			return errPartial
		}
		exports := socket.NewExports(sessions, f.socket, f.readOnly)
		result := loginResult{sessionsResult: describeSessions(exports.Attachments(), failures)}
		if err := a.conclude(result, len(sessions) > 0, failures); err != nil {
			return err
		}
		a.log.Info().Str("socket", f.socket).Msg("serving until interrupted")
		return exports.Serve(ctx, listener, a.log)
	}
	return a.withSessions(ctx, targets, inprocess.Options{Resolve: f.Options, Recover: true, Join: f.join}, use)
}
