package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/boot"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/up"
)

// logInForRoot is boot --login-only.
func (a *app) logInForRoot(ctx context.Context, f bootFlags) error {
	handover := boot.Handover{Cmdline: f.cmdline, Tables: f.tables, Set: a.sources.Set, Config: a.sourcesWith(true).File}
	p, err := a.planBoot(f)
	switch {
	case err != nil:
		return err
	case f.dry || p.Origin == boot.FromNowhere:
		return a.print(describeBoot(p))
	case os.Geteuid() != 0 && env.Root == "/":
		return errBootNeedsRoot
	}
	handover.Rules = a.cfg.RulesFile
	a.booting, a.forRoot = true, boot.InAnyInitramfs()
	b := &boot.Boot{Plan: p, Reconciler: a.rootReconciler(p, true), Log: a.log}
	if err := handover.Save(b.Reconciler.RunDir); err != nil {
		return fmt.Errorf("record the boot's targets: %w", err)
	}
	if err := a.bootOnce(ctx, b); err != nil || !a.forRoot {
		return err
	}
	if err := b.KeepForeignNetwork(); err != nil {
		a.log.Warn().Err(err).Msg("systemd-networkd may remove the address that the root file system needs")
	}
	return nil
}

// rootReconciler returns what attaches the targets of a plan that only logs in.
// Its state has a file's name, so that other files leave its sessions alone, and a diagnosis expects its paths.
func (a *app) rootReconciler(p *boot.Plan, launch bool) *up.Reconciler {
	m := a.reconcilerFor(a.cfg, launch)
	m.Desired.Name = boot.HandoverFile(m.RunDir)
	m.Desired.Targets = p.Entries()
	m.Desired.Mounts = nil
	return m
}

// followRoot is boot --follow. It starts no daemon, as that one's program would lie on the disk that it serves.
func (a *app) followRoot(ctx context.Context) error {
	dir := rundir.For(a.cfg, env.Root)
	if dir == "" {
		return errNoRunDir
	}
	handover, err := boot.LoadHandover(string(dir))
	if err != nil {
		return err
	}
	a.sources.File = handover.Config
	a.sources.Set = slices.Concat(handover.Set, a.sources.Set)
	if handover.Rules != "" {
		a.sources.Set = append(a.sources.Set, "rules="+handover.Rules)
	}
	p, err := a.planBoot(bootFlags{cmdline: handover.Cmdline, tables: handover.Tables, loginOnly: true, follow: true})
	if err != nil {
		return err
	}
	m := a.rootReconciler(p, false)
	var running sync.WaitGroup
	running.Go(func() { tendWithoutDaemon(ctx, m, dir) })
	m.Reconcile(ctx, func([]up.Step) {})
	running.Wait()
	return nil
}

// residentPoll is our choice: how often boot --follow looks whether `srpinit daemon` runs.
const residentPoll = 5 * time.Second

// tendWithoutDaemon looks after the kernel's sessions whenever no `srpinit daemon` does, until ctx ends.
func tendWithoutDaemon(ctx context.Context, m *up.Reconciler, dir rundir.Dir) {
	awaitResident := func(runs bool) {
		for ctx.Err() == nil && (dir.Resident() != "") != runs {
			ctxtime.Sleep(ctx, residentPoll)
		}
	}
	for awaitResident(false); ctx.Err() == nil; awaitResident(false) {
		turn, stop := context.WithCancel(ctx)
		var tending sync.WaitGroup
		tending.Go(func() { m.Tend(turn) })
		awaitResident(true)
		stop()
		tending.Wait()
	}
}

// withoutRoots drops the sessions of a boot --login-only. The root may need one even if nothing holds its disks yet.
func (a *app) withoutRoots(sessions []backend.Attachment) []backend.Attachment {
	dir := string(rundir.For(a.cfg, env.Root))
	isRoots := up.BroughtUp(dir, boot.HandoverFile(dir))
	return slices.DeleteFunc(sessions, func(s backend.Attachment) bool {
		if !isRoots(s) {
			return false
		}
		a.log.Info().Str("path", s.Name).Msg("keeping a session of the root file system")
		return true
	})
}
