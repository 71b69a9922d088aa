package main

import (
	"context"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/boot"
	"github.com/srpinit/srpinit/internal/linux/tool"
	"github.com/srpinit/srpinit/internal/up"
)

// Our choices. systemd gives a service 90 s to stop, and the unit's TimeoutStopSec= is above the limit.
const (
	shutdownGrace = 100 * time.Second
	shutdownLimit = 20 * time.Minute
)

type shutdownFlags struct {
	watch        string
	grace, limit time.Duration
}

func (a *app) shutdownCommand() *cobra.Command {
	var flags shutdownFlags
	cmd := &cobra.Command{
		Use: "at-shutdown", Short: "End the userspace sessions, for the systemd units", Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !shutsDown(cmd.Context()) {
				return badInput(errors.New("systemd is not shutting the machine down"), "Use `srpinit logout`.")
			}
			a.cfg.Via = "" // its interface may have gone
			return a.withHost(cmd.Context(), func(_ context.Context, host *attach.Host) error {
				return a.shutDown(cmd.Context(), host, flags)
			})
		},
	}
	addPortFlags(cmd.Flags())
	f := cmd.Flags()
	f.StringVar(&flags.watch, "watch", "", "while this `FILE` exists, end only the sessions that stay without a path")
	f.DurationVar(&flags.grace, "grace", shutdownGrace, "how long to wait for a disk that is in use")
	f.DurationVar(&flags.limit, "limit", shutdownLimit, "how long to wait for a disk that is still written to")
	return cmd
}

func shutsDown(ctx context.Context) bool {
	_, err := tool.Run(ctx, env.Root, "systemctl", "is-system-running") // it fails in any state but "running"
	exit, failed := errors.AsType[*tool.ExitError](err)
	return failed && strings.HasPrefix(exit.Text, "stopping")
}

func (a *app) shutDown(ctx context.Context, host *attach.Host, flags shutdownFlags) error {
	dir := string(host.Daemon.Dir)
	byLogin, byBoot := up.BroughtUp(dir, boot.HandoverFile(dir)), up.BroughtUp(dir, bootState)
	s := attach.Shutdown{
		Host:    host,
		IsRoots: func(s backend.Attachment) bool { return byLogin(s) || byBoot(s) },
		Leaving: func(sessions []backend.Attachment) { a.suppress(sessions, true) },
	}
	if flags.watch == "" {
		ctx, cancel := context.WithTimeout(ctx, flags.limit)
		defer cancel()
		return errors.Join(s.Finish(ctx, flags.grace)...)
	}
	s.Watch(ctx, func() bool {
		_, err := os.Stat(flags.watch)
		return err == nil
	})
	return nil
}
