// Command srpinit discovers SCSI RDMA Protocol targets, logs in and turns their LUNs into disks.
package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/advice"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/daemon/client"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport/trace"
)

func main() {
	if os.Args[0] == ibsrp.HelperName {
		ibsrp.Helper()
		return
	}
	if isInit() {
		runInit()
	}
	signal.Ignore(syscall.SIGPIPE) // a log that nobody reads must not take the disks away
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)         // a second one ends a shutdown that hangs
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		ctx, _ = signal.NotifyContext(ctx, syscall.SIGHUP) // never stopped: a closing terminal sends it twice
	}
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// env is the running kernel. Tests replace it, so that they never reach a real fabric.
var env = attach.Env{Driver: ibsrp.Driver{Root: "/", Kernel: ibsrp.Linux{}}}

// app is what the commands share.
type app struct {
	stdout, stderr io.Writer
	json           bool
	sources        config.Sources
	cfg            config.Config
	command        advice.Command
	log            zerolog.Logger
	tracePath      string
	trace          *trace.File
	// isInit says that this is an initramfs's first process, and forRoot that a daemon that it starts will carry the
	// root.
	isInit, forRoot bool
	// booting says that the command is boot, which never uses verbs.
	booting bool
	// origins is where the tunables have come from, as far as they could be read.
	origins []config.Origin
	// broken says why a command that can do without the config file has none.
	broken error
	// started says that the command line was good, so a later error is not one of usage.
	started bool
}

// run returns the exit code.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	return new(app).run(ctx, args, stdout, stderr)
}

// rootCommand returns the tree of commands.
func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "srpinit",
		Short: "An SRP (SCSI RDMA Protocol) initiator",
		Long: `srpinit finds SRP targets, logs in and turns their LUNs into disks. Start with "srpinit demo".

Exit codes: 0 done, 1 other failure, 2 bad usage or configuration, 3 nothing found,
4 refused by the target, 5 timed out, 6 in use, 7 only partly done under --require-all.`,
		Version:           version(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: a.configure,
	}
	flags := root.PersistentFlags()
	flags.BoolVar(&a.json, "json", false, "print the result as JSON")
	flags.StringArrayVar(&a.sources.Set, "set", nil, "set a tunable, as `KEY=VALUE`; may be repeated")
	flags.StringVar(&a.sources.File, "config", "", "config `FILE` in YAML, TOML or JSON (default "+defaultConfig+")")
	flags.String("log-level", "info", "`LEVEL` of the log on stderr: debug, info, warn or error")
	root.AddCommand(a.demoCommand(), a.bootCommand(), a.upCommand(), a.downCommand(), a.listCommand(), a.loginCommand(),
		a.logoutCommand(), a.statusCommand(), a.rescanCommand(), a.daemonCommand(), a.flushCommand(),
		a.targetCommand(), a.benchCommand(), a.versionCommand(), a.shutdownCommand())
	root.AddCommand(a.identityCommand(), a.doctorCommand(), a.statsCommand(), a.configCommand(), a.reportCommand())
	root.AddCommand(a.reservationCommand())
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	a.extend(root)
	return root
}

func (a *app) run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	a.stdout, a.stderr = stdout, zerolog.SyncWriter(stderr)
	root := a.rootCommand()
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	if broken := a.trace.Close(); broken != nil {
		a.report(broken)
		err = cmp.Or[error](err, reported{broken})
	}
	if err == nil {
		return 0
	}
	if !a.started {
		err = errcode.Wrap(errcode.BadInput, err, "See `"+cmd.CommandPath()+" --help`.")
	}
	if _, said := errors.AsType[reported](err); !said {
		a.report(err)
	}
	return exitCode(err)
}

// withHost runs use on this machine's ports, with the deadline of --timeout in limited.
func (a *app) withHost(ctx context.Context, use func(limited context.Context, host *attach.Host) error) error {
	m := env
	m.Trace, m.Log = a.trace, a.log
	m.Daemon = client.Client{Dir: rundir.For(a.cfg, m.Root), Settings: a.cfg.Settings, Log: a.console(a.stderr)}
	host, err := attach.NewHost(a.cfg, m)
	if err != nil {
		return err
	}
	defer host.Close()
	ctx, cancel := errcode.WithTimeout(ctx, a.cfg.Timeout)
	defer cancel()
	return use(ctx, host)
}
