package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/boot"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/internal/wire"
)

// configResult is the result of config show.
type configResult struct {
	File       string             `json:"file"`
	FileExists bool               `json:"file_exists"`
	Settings   []settingJSON      `json:"settings"`
	Targets    []configTargetJSON `json:"targets"`
	Mounts     []configMountJSON  `json:"mounts"`
	Rules      []configRuleJSON   `json:"rules"`
}

type settingJSON struct {
	Key    string `json:"key"`
	Value  string `json:"value"`
	Source string `json:"source"`
	Where  string `json:"where,omitempty"`
}

// The values of settingJSON.Source that this command treats specially. The others are those of [config.Origin].
const (
	sourceSet     = "set"
	sourceCmdline = "cmdline"
)

const fromCmdline = "the kernel command line"

// from is the source in words.
func (s settingJSON) from() string {
	switch s.Source {
	case sourceSet:
		return "--set"
	case sourceCmdline:
		return fromCmdline
	}
	return strings.TrimSpace(s.Source + " " + s.Where)
}

var plainWord = lazyregexp.New(`^[\pL\pN_./:%@+,=-]+$`)

// quoteValue quotes a value, if a shell needs that.
func quoteValue(value string) string {
	if plainWord.MatchString(value) {
		return value
	}
	return "'" + strings.ReplaceAll(wire.Printable(value), "'", `'\''`) + "'"
}

func (r configResult) writeText(w io.Writer) {
	if r.FileExists {
		fmt.Fprintf(w, "The config file is %s.\n", wire.Printable(r.File))
	} else {
		fmt.Fprintf(w, "There is no config file %s.\n", wire.Printable(r.File))
	}
	writeSection(w, "SETTING\tVALUE\tFROM", r.Settings)
	writeSection(w, "TARGET\tKEYS\tFROM", r.Targets)
	writeSection(w, "MOUNT\tKEYS\tFROM", r.Mounts)
	writeSection(w, "RULE\tKEYS\tFROM", r.Rules)
}

func (s settingJSON) cells() []string { return []string{s.Key, quoteValue(s.Value), s.from()} }

// writeSection writes a table after an empty line, unless it has no rows.
func writeSection[Row interface{ cells() []string }](w io.Writer, head string, rows []Row) {
	if len(rows) > 0 {
		fmt.Fprintf(w, "\n%s\n", head)
	}
	for _, row := range rows {
		cells := row.cells()
		for i, cell := range cells {
			cells[i] = wire.Printable(cell)
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
}

func (a *app) configCommand() *cobra.Command {
	var forBoot bool
	show := &cobra.Command{
		Use:   "show",
		Short: "Print the settings in force, and where each came from",
		Long: `Print each tunable's value in force, and where it came from. Then print the targets, mounts and rules.

From the weakest to the strongest, the sources are the default, the config file, a SRPINIT_ variable, a flag
and --set. Each value is printed as --set takes it.

These are the settings that a command would get now. A session keeps those of its first login, and a running
daemon has its own flags and variables.

If the config file is broken, show says where, and exits with code 2.`,
		Example: "  srpinit config show\n  srpinit config show --config new.yaml --json",
		Args:    cobra.NoArgs,
		RunE:    func(*cobra.Command, []string) error { return a.showConfig(forBoot) },
	}
	flags := show.Flags()
	addPortFlags(flags)
	addIdentityFlags(flags)
	addRulesFlag(flags)
	flags.BoolVar(&forBoot, "boot", false, "also read the kernel command line, as boot does")
	cmd := &cobra.Command{
		Use:     "config",
		Short:   "Show the configuration",
		Example: "  srpinit config show",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return cmd.Help() }, // so an unknown word is bad usage
	}
	cmd.AddCommand(show)
	return cmd
}

func (a *app) showConfig(forBoot bool) error {
	if !forBoot {
		return a.print(a.describeConfig(a.cfg, a.origins))
	}
	line, err := boot.ParseCmdline(sysfs.At(env.Root, "proc").Text("cmdline"), boot.Mount)
	if err != nil {
		return badInput(err, "")
	}
	sources := a.sourcesWith(true)
	sources.Set = slices.Concat(line.Set, sources.Set)
	sources.Previous = &a.cfg
	cfg, origins, err := config.Explain(sources)
	if err != nil {
		return badInput(err, "")
	}
	for i, o := range origins {
		if o.Source == sourceSet && a.origins[i].Source != sourceSet {
			origins[i].Source = sourceCmdline
		}
	}
	r := a.describeConfig(cfg, origins)
	if len(line.Target.Paths) > 0 {
		r.Targets = slices.Insert(r.Targets, 0, describeEntry(line.Target, fromCmdline))
	}
	if line.Root.Source != (config.Source{}) {
		line.Root.Path = "/"
		r.Mounts = slices.Insert(r.Mounts, 0, describeConfigMount(line.Root, fromCmdline))
	}
	return a.print(r)
}

func (a *app) describeConfig(cfg config.Config, origins []config.Origin) configResult {
	file, _ := a.configPath()
	r := configResult{
		File: file, FileExists: a.hasConfig(),
		Targets: []configTargetJSON{}, Mounts: []configMountJSON{}, Rules: []configRuleJSON{},
	}
	for _, o := range origins {
		if o.Key == "run_dir" { // whose default depends on the user
			o.Value = cmp.Or(o.Value, string(rundir.For(cfg, env.Root)))
		}
		r.Settings = append(r.Settings, settingJSON(o))
	}
	for _, e := range cfg.Targets {
		r.Targets = append(r.Targets, describeEntry(e, file))
	}
	for _, m := range cfg.Mounts {
		r.Mounts = append(r.Mounts, describeConfigMount(m, file))
	}
	for _, rule := range cfg.Rules {
		r.Rules = append(r.Rules, describeRule(rule))
	}
	return r
}
