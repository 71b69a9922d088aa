package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/report"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/internal/wire"
)

// reportTime is our choice: the limit of each part. doctor gets a third of it twice, and must outlast sa.timeout.
const reportTime = 45 * time.Second

type reportResult struct {
	Path  string     `json:"path"`
	Bytes int64      `json:"bytes"`
	Parts []partJSON `json:"parts"`
}

type partJSON struct {
	Name  string       `json:"name"`
	State report.State `json:"state"`
	Note  string       `json:"note,omitempty"`
}

func (r reportResult) writeText(w io.Writer) {
	fmt.Fprintf(w, "Wrote %s\n", wire.Printable(r.Path))
	failed := slices.DeleteFunc(slices.Clone(r.Parts), func(p partJSON) bool { return p.State != report.Failed })
	if len(failed) > 0 {
		fmt.Fprintf(w, "%d of its %d parts failed. Its index.txt says why.\n", len(failed), len(r.Parts))
	}
}

func (a *app) reportCommand() *cobra.Command {
	var output string
	cmd := &cobra.Command{
		Use:   "report",
		Short: "Write one archive for a support case",
		Long: `Write one archive, in tar.gz, with what a support case needs.

It has the version, status, doctor, identity, the settings, the config and rules files, the records, the logs,
the kernel's lines, the ports and the multipath maps. Run it as root, or some parts will be missing.

Report disturbs no session, and works on a broken machine. A part that fails or runs out of time is named on
stderr and in the archive's index.txt. The exit code is still 0.

Only you can read the archive, and it never replaces a file. It has addresses, GUIDs and names of this machine
and its targets, so look through it before you send it.`,
		Example: "  srpinit report\n  srpinit report --output /var/tmp/case.tar.gz",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			limit := reportTime
			if cmd.Flags().Changed("timeout") {
				limit = a.cfg.Timeout
			}
			return a.writeReport(cmd.Context(), output, limit)
		},
	}
	cmd.Flags().StringVarP(&output, "output", "o", ".",
		"write to this new `FILE`, to srpinit-report-HOST-TIME.tar.gz in this directory, or with - to stdout")
	cmd.Flags().String("timeout", reportTime.String(), "give up on a part after this `DURATION`")
	return cmd
}

var notInFileName = lazyregexp.New(`[^\w.-]`)

func (a *app) writeReport(ctx context.Context, output string, limit time.Duration) error {
	now := time.Now()
	host, _ := os.Hostname() // the name will do without
	name := "srpinit-report-" + notInFileName.ReplaceAllString(host, "_") + now.Format("-20060102-150405")
	if output == "-" {
		if a.json {
			return badInput(errors.New("the archive and the JSON cannot both go to stdout"), "Name a file with --output.")
		}
		return report.Write(a.stdout, name, now, a.collectReport(ctx, limit))
	}
	file, err := createReport(output, name)
	if err != nil {
		return err
	}
	outcomes := a.collectReport(ctx, limit)
	err = errors.Join(report.Write(file, name, now, outcomes), file.Close())
	if err != nil {
		return errors.Join(fmt.Errorf("write the report: %w", err), os.Remove(file.Name()))
	}
	info, err := os.Stat(file.Name())
	if err != nil {
		return err
	}
	r := reportResult{Path: file.Name(), Bytes: info.Size()}
	for _, o := range outcomes {
		r.Parts = append(r.Parts, partJSON{o.Name, o.State, o.Note})
	}
	return a.print(r)
}

// createReport makes a new file: output, or else one in that directory with name, and a number if that is taken.
func createReport(output, name string) (*os.File, error) {
	output, err := filepath.Abs(output)
	if err != nil {
		return nil, err
	}
	create := func(path string) (*os.File, error) {
		return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	}
	var file *os.File
	if info, missing := os.Stat(output); missing != nil || !info.IsDir() {
		file, err = create(output)
	} else {
		file, err = create(filepath.Join(output, name+".tar.gz"))
		for n := 2; errors.Is(err, fs.ErrExist); n++ {
			file, err = create(filepath.Join(output, fmt.Sprintf("%s-%d.tar.gz", name, n)))
		}
	}
	if err != nil {
		return nil, badInput(fmt.Errorf("create the report: %w", err), "Name another file or directory with --output.")
	}
	return file, nil
}

// collectReport names the parts that fail, whatever the log level.
func (a *app) collectReport(ctx context.Context, limit time.Duration) []report.Outcome {
	if os.Geteuid() != 0 {
		a.log.Warn().Msg("without root, the report lacks the system's daemon, and may lack the fabric and the logs")
	}
	machine := report.Machine{Root: env.Root, Dir: rundir.For(a.cfg, env.Root)}
	outcomes := report.Collect(ctx, slices.Concat(a.commandParts(limit), a.configParts(), machine.Parts()), limit)
	for _, o := range outcomes {
		if o.State == report.Failed {
			a.report(fmt.Errorf("part %s: %s", o.Name, o.Note))
		}
	}
	return outcomes
}

// bootWord matches a kernel command line that has words for srpinit.
var bootWord = lazyregexp.New(`(?i)\bsrp\.|ib_srp:`)

// commandParts returns the output of srpinit's other commands, with the settings that report has been given.
func (a *app) commandParts(limit time.Duration) []report.Part {
	var given []string
	file, named := a.configPath()
	if named {
		given = []string{"--config", file}
	}
	for _, item := range a.sources.Set {
		given = append(given, "--set", item)
	}
	// A command that runs out of time by itself says what it was waiting for.
	limited := slices.Concat(given, []string{"--set", "timeout=" + (limit / 3).String()})
	withoutFile, note := limited, ""
	if a.broken != nil {
		withoutFile, note = slices.Concat(limited, []string{"--config", os.DevNull}), ", without the broken config file"
	}
	forStatus, statusNote := limited, "" // which itself does without a default file that is broken
	if named {
		forStatus, statusNote = withoutFile, note
	}
	part := func(name, command string, flags []string, note string) report.Part {
		c := report.Command{
			Path: "/proc/self/exe", Args: slices.Concat(os.Args[:1], strings.Fields(command), flags),
			Judges: command == "doctor",
		}
		return c.Part(name, "srpinit "+command+note)
	}
	parts := []report.Part{
		part("version.txt", "version", nil, ""),
		part("status.txt", "status", forStatus, statusNote),
		part("status.json", "status --json", forStatus, statusNote),
		part("doctor.txt", "doctor", withoutFile, note),
		part("identity.txt", "identity", withoutFile, note),
		part("settings.txt", "config show", given, ""),
		part("settings.json", "config show --json", given, ""),
	}
	if bootWord.MatchString(sysfs.At(env.Root, "proc").Text("cmdline")) {
		parts = append(parts, part("settings-boot.txt", "config show --boot", given, ""))
	}
	return parts
}

// configParts returns the config file and the rules file, even if they are broken.
func (a *app) configParts() []report.Part {
	file, _ := a.configPath()
	parts := []report.Part{report.File("config/"+filepath.Base(file), file)}
	for _, o := range a.origins {
		if o.Key == "rules" && o.Value != "" {
			parts = append(parts, report.File("rules/"+filepath.Base(o.Value), o.Value))
		}
	}
	return parts
}
