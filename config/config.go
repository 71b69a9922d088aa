// Package config turns targets, a file, flags and the environment into validated values.
package config

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/pflag"
	"github.com/spf13/viper"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

const envPrefix = "srpinit"

// Config is every tunable, each within its range, and the targets, mounts and rules of a file.
type Config struct {
	// Timeout is one deadline for discovery, login and the scan for LUNs.
	Timeout  time.Duration
	LogLevel zerolog.Level
	// Via names the local port, or is empty to go by the route.
	Via string
	// Identity has a zero GUID if that of the local port is to be used.
	Identity login.Identity
	// UseNodeGUID asks for the GUID of the adapter instead. On the userspace path the two are one.
	UseNodeGUID bool

	MAD mad.Config
	CM  connection.Config
	// MTU caps the path MTU. PathTimeout is how long a peer may be silent.
	MTU         int
	PathTimeout time.Duration
	// NoECN and NoGSO turn those features of a RoCE endpoint off.
	NoECN, NoGSO bool
	Login        login.Config
	Retry        login.Policy
	Session      session.Config
	Discovery    ioc.AgentConfig
	Kernel       Kernel
	Service      Service
	Verbs        Verbs
	// Metrics is the address to serve them on, or empty.
	Metrics string
	// Multipath is for the mounts.
	Multipath Multipath

	// Targets is nil unless the file has a value for that key.
	Targets []Entry
	Mounts  []Mount
	// Rules is the file's deny rules, then its allow rules, then those of the rules file.
	Rules Rules
	// FileRules is only those of the rules file.
	FileRules Rules
	// RulesFile is that file's absolute path, and RulesOverridden says that the config file is not what names it.
	RulesFile       string
	RulesOverridden bool

	// Settings is what the sources state about sessions, as items for [Sources.Set].
	// Another process can load the same from them.
	Settings []string
	// Warnings says which values were out of range, which variables are unknown, and which sources are unstable.
	Warnings []string
}

// Sources is a file, which the SRPINIT_* variables override, and what overrides those.
type Sources struct {
	// File is the path of a config file, or empty. It is TOML or JSON if its extension says so, and otherwise YAML.
	File string
	// Flags may hold a flag for any key, spelled with dashes: --log-level sets log_level.
	Flags *pflag.FlagSet
	// Set is KEY=VALUE items, which override everything.
	Set []string
	// Previous is what an earlier Load has returned. A pipe can be read only once, so its rules are taken from there.
	Previous *Config
	// NoEnvironment leaves the SRPINIT_* variables unread.
	NoEnvironment bool
}

// FileVariable names the config file, where a flag does not.
const FileVariable = "SRPINIT_CONFIG"

// flag returns the flag for a key, if there is one.
func (src Sources) flag(key string) *pflag.Flag {
	if src.Flags == nil {
		return nil
	}
	return src.Flags.Lookup(strings.ReplaceAll(key, "_", "-"))
}

func (src Sources) merge(f *file) (*viper.Viper, []string, error) {
	v := viper.New()
	v.SetEnvPrefix(envPrefix)
	v.SetEnvKeyReplacer(strings.NewReplacer(".", "_"))
	if !src.NoEnvironment {
		v.AutomaticEnv()
	}
	var keys []string
	for _, t := range f.table {
		keys = append(keys, t.key)
		if f.tunables[t.key].node != nil {
			v.SetDefault(t.key, f.setting(t.key))
		}
		if flag := src.flag(t.key); flag != nil {
			if err := v.BindPFlag(t.key, flag); err != nil {
				return nil, nil, err
			}
		}
	}
	for _, item := range src.Set {
		name, value, ok := strings.Cut(item, "=")
		i := slices.IndexFunc(keys, func(key string) bool { return plainKey(key) == plainKey(name) })
		switch {
		case i < 0:
			return nil, nil, fmt.Errorf("there is no tunable %.64q; there are: %s", name, strings.Join(keys, ", "))
		case !ok:
			return nil, nil, fmt.Errorf("%s has no value: write %[1]s=VALUE", keys[i])
		}
		v.Set(keys[i], value)
	}
	return v, keys, nil
}

// Default returns every tunable at its default, with no targets, mounts or rules.
// Unlike [Load], it reads neither the environment nor any file.
func Default() Config {
	var c Config
	for _, t := range c.tunables() {
		if _, err := t.set(t.initial); err != nil {
			panic(fmt.Sprintf("config: the default of %s is invalid: %v", t.key, err))
		}
	}
	c.Service.ForegroundLimit = c.PathTimeout
	return c
}

// Load reads all the sources. An unknown key, a value of the wrong kind or a missing file is an error.
func Load(src Sources) (Config, error) { return src.load(func(Origin) {}) }

// load calls note for each tunable that it has read, and for one that is invalid.
func (src Sources) load(note func(Origin)) (Config, error) {
	if src.Previous != nil && isPipe(src.File) {
		return Config{}, errPipe(src.File)
	}
	f, err := readFile(src.File)
	if err != nil {
		return Config{}, err
	}
	v, keys, err := src.merge(f)
	if err != nil {
		return Config{}, err
	}
	c := Config{Targets: f.targets, Mounts: f.mounts, Rules: slices.Concat(f.deny, f.allow)}
	c.warnOfUnstableSources()
	for _, t := range c.tunables() {
		value := t.initial
		if v.IsSet(t.key) {
			value = strings.TrimSpace(v.GetString(t.key))
			if isSetting(t.key, value) {
				c.Settings = append(c.Settings, t.key+"="+value)
			}
		}
		stored, err := c.set(t, value, f, src)
		note(src.origin(f, t.key, stored))
		if err != nil {
			return Config{}, err
		}
	}
	if err := c.Kernel.Timers.check(); err != nil {
		if src.File != "" {
			err = fmt.Errorf("%s: %w", src.File, err)
		}
		return Config{}, err
	}
	c.Kernel.inherit(&c, v.IsSet)
	c.Service.ForegroundLimit = c.PathTimeout
	if v.IsSet("recovery.limit") {
		c.Service.ForegroundLimit = c.Service.Recovery.Limit
	}
	if !src.NoEnvironment {
		c.warnOfUnknownVariables(keys)
	}
	return c, nil
}

// isSetting reports whether a stated value belongs in [Config.Settings].
func isSetting(key, value string) bool {
	if key == "initiator_ext" {
		return !strings.EqualFold(value, "auto") // which states nothing
	}
	return !slices.Contains([]string{"rules", "metrics", "multipath"}, key)
}

// set stores a tunable, and returns it as stored. Its errors and warnings name the source of the value.
func (c *Config) set(t tunable, value string, f *file, src Sources) (stored string, err error) {
	withSource := func(err error) error {
		if value != "" && !src.NoEnvironment && strings.TrimSpace(os.Getenv(variable(t.key))) == value {
			err = fmt.Errorf("%w (from %s)", err, variable(t.key))
		} else if v := f.tunables[t.key]; v.node != nil && f.setting(t.key) == value {
			return v.fail(err)
		}
		return fmt.Errorf("%s: %w", t.key, err)
	}
	clamped, err := t.set(value)
	if t.key == "rules" && value != "" {
		err = c.readRules(value, src.Previous)
		c.RulesOverridden = f.tunables[t.key].node == nil || f.setting(t.key) != c.RulesFile
		c.Rules = append(c.Rules, c.FileRules...)
		c.Warnings = append(c.Warnings, c.FileRules.warnings()...)
	}
	if err != nil {
		return value, withSource(err)
	}
	if clamped != "" {
		warning := withSource(fmt.Errorf("%.64s is out of range, so it is %s", value, clamped))
		c.Warnings = append(c.Warnings, warning.Error())
	}
	return cmp.Or(clamped, value), nil
}

func (c *Config) warnOfUnknownVariables(keys []string) {
	for _, item := range os.Environ() {
		name, _, _ := strings.Cut(item, "=")
		if !strings.HasPrefix(name, variable("")) || name == FileVariable {
			continue
		}
		if !slices.ContainsFunc(keys, func(key string) bool { return variable(key) == name }) {
			c.Warnings = append(c.Warnings, fmt.Sprintf("%.64q sets no tunable", name))
		}
	}
}

// variable returns the name under which viper looks a key up in the environment.
func variable(key string) string { return strings.ToUpper(envPrefix + "_" + plainKey(key)) }

// plainKey makes the spellings of a key, a flag and a variable equal.
func plainKey(key string) string { return separators.Replace(strings.ToLower(strings.TrimSpace(key))) }

var separators = strings.NewReplacer(".", "_", "-", "_")
