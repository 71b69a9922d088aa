// Package config turns targets, flags and the environment into validated values.
package config

import (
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

// Config is every tunable, each within its range.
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
	Login       login.Config
	Retry       login.Policy
	Session     session.Config
	Discovery   ioc.AgentConfig
	Kernel      Kernel
	Service     Service

	// Warnings says which values were out of range, and which variables are unknown.
	Warnings []string
}

// Sources is what overrides the SRPINIT_* variables, which override the defaults.
type Sources struct {
	// Flags may hold a flag for any key, spelled with dashes: --log-level sets log_level.
	Flags *pflag.FlagSet
	// Set is KEY=VALUE items, which override everything.
	Set []string
}

func (src Sources) merge(table []tunable) (*viper.Viper, []string, error) {
	v := viper.New()
	v.SetEnvPrefix(envPrefix)
	v.SetEnvKeyReplacer(strings.NewReplacer(".", "_"))
	v.AutomaticEnv()
	var keys []string
	for _, t := range table {
		keys = append(keys, t.key)
		if src.Flags == nil {
			continue
		}
		if flag := src.Flags.Lookup(strings.ReplaceAll(t.key, "_", "-")); flag != nil {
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

// Given returns what the sources and the environment state, as items for Set. Another process can load the same from them.
func (src Sources) Given() (items []string, err error) {
	v, keys, err := src.merge(new(Config).tunables())
	for _, key := range keys {
		if v.IsSet(key) {
			items = append(items, key+"="+v.GetString(key))
		}
	}
	return items, err
}

// Load reads the tunables. An unknown key or a value of the wrong kind is an error.
func Load(src Sources) (Config, error) {
	var c Config
	table := c.tunables()
	v, keys, err := src.merge(table)
	if err != nil {
		return Config{}, err
	}
	for _, t := range table {
		value := t.initial
		if v.IsSet(t.key) {
			value = strings.TrimSpace(v.GetString(t.key))
		}
		clamped, err := t.set(value)
		if err != nil {
			if value != "" && strings.TrimSpace(os.Getenv(variable(t.key))) == value {
				err = fmt.Errorf("%w (from %s)", err, variable(t.key))
			}
			return Config{}, fmt.Errorf("%s: %w", t.key, err)
		}
		if clamped != "" {
			c.Warnings = append(c.Warnings, fmt.Sprintf("%s: %.64s is out of range, so it is %s", t.key, value, clamped))
		}
	}
	if err := c.Kernel.Timers.check(); err != nil {
		return Config{}, err
	}
	c.Kernel.inherit(&c, v.IsSet)
	if c.Service.ForegroundLimit = c.PathTimeout; v.IsSet("recovery.limit") {
		c.Service.ForegroundLimit = c.Service.Recovery.Limit
	}
	c.warnOfUnknownVariables(keys)
	return c, nil
}

func (c *Config) warnOfUnknownVariables(keys []string) {
	for _, item := range os.Environ() {
		name, _, _ := strings.Cut(item, "=")
		if strings.HasPrefix(name, variable("")) && !slices.ContainsFunc(keys, func(key string) bool { return variable(key) == name }) {
			c.Warnings = append(c.Warnings, fmt.Sprintf("%.64q sets no tunable", name))
		}
	}
}

// variable returns the name under which viper looks a key up in the environment.
func variable(key string) string { return strings.ToUpper(envPrefix + "_" + plainKey(key)) }

// plainKey makes the spellings of a key, a flag and a variable equal.
func plainKey(key string) string {
	return strings.NewReplacer(".", "_", "-", "_").Replace(strings.ToLower(strings.TrimSpace(key)))
}
