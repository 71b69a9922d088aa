package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	stdlog "log"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/advice"
	"github.com/srpinit/srpinit/internal/boot"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/internal/wire"
)

// bootState is the name under which a boot that mounts the root records what it brings up.
const bootState = "(boot)"

type bootFlags struct {
	cmdline           string
	tables            []string
	dry, kexec        bool
	loginOnly, follow bool
}

func (f *bootFlags) checkUsage(cmd *cobra.Command, args []string) error {
	ofPlan := []string{"cmdline", "sbft", "config", "dry-run", "kexec", "login-only"}
	switch {
	case f.loginOnly && f.kexec:
		return errors.New("give either --login-only or --kexec")
	case f.follow && slices.ContainsFunc(ofPlan, cmd.Flags().Changed):
		return errors.New("--follow repeats the plan of --login-only, so it goes without the other flags of boot")
	}
	return cobra.NoArgs(cmd, args)
}

func (f *bootFlags) task() boot.Task {
	switch {
	case f.loginOnly:
		return boot.LogIn
	case f.kexec:
		return boot.Kexec
	}
	return boot.Mount
}

func (a *app) bootCommand() *cobra.Command {
	var f bootFlags
	cmd := &cobra.Command{
		Use:   "boot",
		Short: "Boot from an SRP disk, in an initramfs",
		Long: `Boot this machine from an SRP disk. Run it in an initramfs.

Boot loads modules, brings the network up, attaches the targets, and mounts the root file system on
` + boot.NewRoot + `. When srpinit runs as /init, it needs no argument, and then switches to the new root.
Under another init, it returns instead.

Boot takes its targets from srp.target= on the kernel command line, iPXE's boot firmware table (sBFT),
the config file, or a DHCP root path.

With --kexec, boot finds a boot configuration on the disks and loads its kernel. It then logs out and starts
that kernel.

With --login-only, boot makes one attempt to attach the targets, and leaves the network and the root to the
initramfs. Down and logout --all leave those sessions alone. In the booted system, boot --follow adds the
paths that were missing.`,
		Example: `  srpinit boot --dry-run --cmdline 'ip=dhcp srp.target=192.0.2.2:5555 root=PARTLABEL=root rw'`,
		Args:    f.checkUsage,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !cmd.Flags().Changed("cmdline") {
				f.cmdline = sysfs.At(env.Root, "proc").Text("cmdline")
			}
			if !cmd.Flags().Changed("sbft") {
				f.tables = boot.Tables(env.Root)
			}
			switch {
			case f.follow:
				return a.followRoot(cmd.Context())
			case f.loginOnly:
				return a.logInForRoot(cmd.Context(), f)
			}
			return a.boot(cmd.Context(), f)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.cmdline, "cmdline", "", "read this `STRING` instead of the kernel's command line")
	flags.StringArrayVar(&f.tables, "sbft", nil, "read this `FILE` instead of the firmware's sBFT")
	flags.BoolVar(&f.dry, "dry-run", false, "print the plan that /init would follow, and change nothing")
	flags.BoolVar(&f.kexec, "kexec", false, "start a kernel from the disks; srp.kexec on the command line does the same")
	flags.BoolVar(&f.loginOnly, "login-only", false, "only attach the targets (dracut and initramfs-tools use this)")
	flags.BoolVar(&f.follow, "follow", false,
		"keep all paths of an earlier --login-only attached, until stopped (srpinit-root.service uses this)")
	return cmd
}

// planBoot makes the command line's tunables those of a, below any --set.
func (a *app) planBoot(f bootFlags) (*boot.Plan, error) {
	line, err := boot.ParseCmdline(f.cmdline, f.task())
	if err != nil {
		return nil, badInput(err, "")
	}
	a.sources.Set = slices.Concat(line.Set, a.sources.Set)
	a.cfg, err = a.load(!f.follow || a.sources.File != "") // the booted system's own file is not the boot's
	if err != nil {
		return nil, badInput(err, "")
	}
	a.log = a.newLog(a.stderr, a.cfg.LogLevel)
	p, err := boot.NewPlan(line, a.cfg, f.tables, f.dry || a.isInit, f.dry || boot.InInitramfs())
	if err != nil {
		return nil, err
	}
	for _, warning := range slices.Concat(a.cfg.Warnings, p.Warnings) {
		a.log.Warn().Msg(wire.Printable(warning))
	}
	return p, nil
}

func (a *app) boot(ctx context.Context, f bootFlags) error {
	defer boot.LeaveConsole()
	p, err := a.planBoot(f)
	for err != nil && !a.isInit && os.Getppid() == 1 && boot.InInitramfs() && boot.Shell() == "" && ctx.Err() == nil {
		a.report(err) // u-root's init would exit after us, and the kernel panic
		boot.Pause(a.stderr, time.Minute)
	}
	switch {
	case err != nil:
		return err
	case f.dry:
		return a.print(describeBoot(p))
	case os.Geteuid() != 0:
		return errBootNeedsRoot
	}
	stdlog.SetOutput(io.Discard) // u-root's packages narrate there
	a.booting, a.forRoot = true, p.Switch
	if boot.InInitramfs() {
		err = boot.MountSystem()
	}
	b := &boot.Boot{Plan: p, Reconciler: a.reconcilerFor(a.cfg, true), Log: a.log, Coldplug: boot.InInitramfs()}
	b.Reconciler.Desired.Name = bootState
	for err == nil {
		failure := a.bootOnce(ctx, b)
		// Under another init, returning is what offers its shell.
		if failure == nil || ctx.Err() != nil || errors.Is(failure, boot.ErrStranded) || !a.isInit && boot.Shell() != "" {
			return failure
		}
		boot.Pause(a.stderr, bootPause)
	}
	return err
}

var errBootNeedsRoot = badInput(errors.New("a boot needs root"), "--dry-run does not.")

// Our choices.
const (
	bootPause  = 10 * time.Second
	doctorTime = 30 * time.Second
)

// bootOnce returns a failure that has been reported.
func (a *app) bootOnce(ctx context.Context, b *boot.Boot) error {
	limited, cancel := errcode.WithTimeout(ctx, a.cfg.Timeout)
	defer cancel()
	steps, err := a.attachAtBoot(limited, b)
	if len(steps) > 0 {
		_ = a.printResult(stepsResult{}, steps) // a boot goes on without a console
	} else if err != nil {
		a.report(err)
	}
	switch {
	case err != nil:
		a.printVerdict(ctx, b.Reconciler)
		return reported{err}
	case b.Kexec:
		err = b.Execute(limited, steps)
	case b.Switch:
		err = b.SwitchRoot(initArgs())
	case b.LoginOnly && b.SoleRoot:
		err = b.NameRoot(limited, steps)
	}
	if err == nil {
		return nil
	}
	a.report(err)
	return reported{err}
}

func (a *app) attachAtBoot(ctx context.Context, b *boot.Boot) ([]up.Step, error) {
	if a.isInit {
		restore := boot.Batch()
		defer restore()
	}
	return b.Attach(ctx)
}

func (a *app) printVerdict(ctx context.Context, m *up.Reconciler) {
	host, err := m.NewHost(m.Console)
	if err != nil {
		return // as the steps have said
	}
	defer host.Close()
	ctx, cancel := errcode.WithTimeout(ctx, doctorTime)
	defer cancel()
	exam := doctor.Exam{Local: len(m.Desired.Targets) == 0}
	for _, e := range m.Desired.Targets {
		exam.Cases = append(exam.Cases, new(caseFlags).entryCase(e))
	}
	r, _ := describeCheckups(doctor.Run(ctx, host, exam))
	fmt.Fprintln(a.stderr, "\nThe boot has failed. This is the report of srpinit doctor:")
	advice.FitResult(a.advice(), r).writeText(a.stderr)
}
