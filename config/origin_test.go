package config_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/spf13/pflag"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/pin"
)

func TestExplainNamesTheSourceThatCounts(t *testing.T) {
	file := filepath.Join(t.TempDir(), "c.yaml")
	text := "timeout: 5s\nvia: 5s\nlog_level: warn\nmad: {attempts: 7}\nqueue_depth: 9999\n"
	check.NoError(t, os.WriteFile(file, []byte(text), 0o600))
	t.Setenv("SRPINIT_TIMEOUT", "5s")
	t.Setenv("SRPINIT_VIA", "5s")
	t.Setenv("SRPINIT_LOG_LEVEL", "warn")
	t.Setenv("SRPINIT_MAD_ATTEMPTS", "")
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	for _, name := range []string{"timeout", "via", "log-level"} {
		flags.String(name, "unused", "")
	}
	check.NoError(t, flags.Parse([]string{"--timeout=5s", "--via=5s"}))
	_, origins, err := config.Explain(config.Sources{File: file, Flags: flags, Set: []string{" Timeout=5s"}})
	check.NoError(t, err)
	check.Equal(t, len(origins), len(config.Keys()))
	for _, want := range []config.Origin{
		{Key: "timeout", Value: "5s", Source: "set"},
		{Key: "via", Value: "5s", Source: "flag", Where: "--via"},
		{Key: "log_level", Value: "warn", Source: "environment", Where: "SRPINIT_LOG_LEVEL"},
		{Key: "mad.attempts", Value: "7", Source: "file", Where: file + ":4"},
		{Key: "queue_depth", Value: "4096", Source: "file", Where: file + ":5"},
		{Key: "kernel.queue_size", Value: "4096", Source: "tunable", Where: "queue_depth"},
		{Key: "kernel.max_sect", Source: "default"},
		{Key: "cm.attempts", Value: "16", Source: "default"},
	} {
		check.That(t, slices.Contains(origins, want), "%+v is not in %+v", want, origins)
	}
}

func TestSetTakesExplainedValuesBack(t *testing.T) {
	var extremes []string
	for _, key := range config.Keys() {
		for _, huge := range []string{"99999999999999", "999999h"} {
			cfg, err := config.Load(config.Sources{Set: []string{key + "=" + huge}})
			if err == nil && len(cfg.Warnings) > 0 {
				extremes = append(extremes, key+"="+huge)
			}
		}
	}
	check.That(t, len(extremes) > 30, "only these are out of range: %v", extremes)
	for _, src := range []config.Sources{{}, {File: pin.Path("full.yaml")}, {Set: extremes}} {
		first, origins, err := config.Explain(src)
		check.NoError(t, err)
		var set []string
		for _, o := range origins {
			set = append(set, o.Key+"="+o.Value)
		}
		second, again, err := config.Explain(config.Sources{Set: set})
		check.NoError(t, err)
		check.DeepEqual(t, second.Warnings, nil)
		check.DeepEqual(t, second.Session, first.Session)
		check.DeepEqual(t, second.Kernel.Timers, first.Kernel.Timers)
		for i, o := range origins {
			if o.Value != "" {
				check.Equal(t, again[i].Value, o.Value)
			}
		}
	}
}
