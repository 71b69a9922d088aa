package config

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/pflag"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

func load(t *testing.T, set ...string) Config {
	t.Helper()
	c, err := Load(Sources{Set: set})
	check.NoError(t, err)
	again, err := Load(Sources{Set: c.Settings})
	check.NoError(t, err)
	check.DeepEqual(t, again.Settings, c.Settings)
	c.Settings = nil // which keeps the spelling
	return c
}

func TestDefaults(t *testing.T) {
	c := load(t)
	check.Equal(t, c.MAD, mad.Config{
		Timeout: 100 * time.Millisecond, MaxTimeout: time.Second, Attempts: 7, TransferTimeout: 40 * time.Second,
		MaxMessage: 8 << 20,
	})
	check.That(t, c.Retry.Attempts == 3 && c.Identity == login.Identity{} && c.LogLevel == zerolog.InfoLevel &&
		len(c.Warnings) == 0, "got %+v", c)
}

func TestDefaultIgnoresTheEnvironment(t *testing.T) {
	want := load(t)
	t.Setenv("SRPINIT_QUEUE_DEPTH", "2")
	t.Setenv("SRPINIT_RULES", "/absent")
	t.Setenv("SRPINIT_UNKNOWN", "1")
	t.Setenv(FileVariable, "/absent")
	Default().Kernel.Options["queue_size"] = 1 // must not reach the next caller
	check.DeepEqual(t, Default(), want)
}

func TestSetBeatsFlagBeatsEnvironment(t *testing.T) {
	t.Setenv("SRPINIT_MAD_ATTEMPTS", "2")
	t.Setenv("SRPINIT_TIMEOUT", "2s")
	t.Setenv("SRPINIT_INITIATOR_EXT", "2")
	t.Setenv("SRPINIT_INITIATOR_GUID", "2")
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	for _, name := range []string{"timeout", "initiator-ext", "initiator-guid"} {
		flags.String(name, "", "")
	}
	check.NoError(t, flags.Parse([]string{"--timeout=3s", "--initiator-ext=3"}))
	c, err := Load(Sources{Flags: flags, Set: []string{"timeout=9s", "timeout=4s"}})
	check.NoError(t, err)
	check.That(t, c.MAD.Attempts == 2 && c.Identity == login.Identity{GUID: 2, Ext: 3} && c.Timeout == 4*time.Second,
		"got %+v", c)
}

func TestSpellingsAgree(t *testing.T) {
	for _, group := range [][]string{
		{"mad.timeout=1500ms", "MAD_TIMEOUT=1.5s", " mad-timeout = 1.5 S\r"},
		{"max_transfer=65536", "max-transfer=64k", "max_transfer=64 KiB", "max_transfer=64Ki", "max_transfer=64KB"},
		{"timeout=8760h", "timeout=0", "timeout=0s"},
		{"queue_depth=10", "queue_depth=010"},
		{"immediate_data=false", "immediate_data=N", "immediate_data=off"},
		{"log_level=warn", "log_level=WARNING"},
		{"initiator_ext=id-ext", "initiator_ext=ID_EXT"},
		{"initiator_guid=0002c9030bbb0021", "initiator_guid=0x2C9030BBB0021", "initiator_guid=0002:c903:0bbb:0021"},
	} {
		want := load(t, group[0])
		check.That(t, len(want.Warnings) == 0, "%s: %v", group[0], want.Warnings)
		for _, item := range group[1:] {
			check.DeepEqual(t, load(t, item), want)
		}
	}
	check.Equal(t, load(t, "initiator_ext=reversed").Identity.ExtSource, login.ExtReversed)
}

func TestOutOfRangeIsClampedWithAWarning(t *testing.T) {
	c := load(t, "path.retry_count=264", "queue_depth=99999999999999999999", "mad.timeout=0", "max_transfer=9999999p",
		"login.attempts=-1")
	check.That(t, c.CM.RetryCount == 7 && c.Session.QueueDepth == 4096 && c.MAD.Timeout == time.Millisecond &&
		c.Session.MaxTransfer == 32<<20 && c.Retry.Attempts == 1, "got %+v", c)
	check.Equal(t, len(c.Warnings), 5)
	check.Equal(t, c.Warnings[0], "mad.timeout: 0 is out of range, so it is 1ms")
}

func TestBadValueNamesTheKey(t *testing.T) {
	for item, want := range map[string]string{
		"depth=1":           `no tunable "depth"; there are: timeout,`,
		"queue_depth":       "write queue_depth=VALUE",
		"queue_depth=1.5":   `queue_depth: "1.5" is not a whole number`,
		"timeout=30":        `timeout: "30" is not a duration with a unit`,
		"max_transfer=big":  "max_transfer: ",
		"log_level=":        "log_level: ",
		"immediate_data=2":  "immediate_data: ",
		"initiator_guid=0":  "initiator_guid: ",
		"initiator_ext=any": "initiator_ext: ",
	} {
		_, err := Load(Sources{Set: []string{item}})
		check.ErrorHas(t, err, want)
	}
}

func TestManualHasEveryKeyWithItsDefault(t *testing.T) {
	manual, err := os.ReadFile("../docs/configuration.md")
	check.NoError(t, err)
	for _, tunable := range new(Config).tunables() {
		_, row, found := strings.Cut(string(manual), "| `"+tunable.key+"` | ")
		check.That(t, found, "%s is not in the manual", tunable.key)
		if tunable.initial != "" {
			documented, _, _ := strings.Cut(row, " |")
			check.DeepEqual(t, load(t, tunable.key+"="+documented), load(t, tunable.key+"="+tunable.initial))
		}
	}
}

func TestKernelKeepsItsDefaultsUnlessAsked(t *testing.T) {
	check.Equal(t, len(load(t).Kernel.Options), 0)
	c := load(t, "queue_depth=128", "max_transfer=1m", "message_size=996", "kernel.max_it_iu_size=500",
		"path.retry_count=1", "kernel.cmd_sg_entries=999")
	check.DeepEqual(t, c.Kernel.Options, map[string]int{
		"queue_size": 128, "max_sect": 2048, "max_it_iu_size": 500, "tl_retry_count": 2, "cmd_sg_entries": 255,
	})
	check.Equal(t, len(c.Warnings), 2) // of cmd_sg_entries and the retry count
}

func TestTimers(t *testing.T) {
	for given, want := range map[string]string{ // for one path, and for several
		"reconnect_delay=auto":                                      "{5 600 off} {5 5 off}",
		"reconnect_delay=OFF dev_loss_tmo=1m":                       "{off off 60} {off 5 60}",
		"dev_loss_tmo=3":                                            "{5 off 3} {5 off 3}",
		"dev_loss_tmo=1h":                                           "{5 600 3600} {5 5 3600}",
		"fast_io_fail_tmo=off":                                      "{5 off 600} {5 off 600}",
		"fast_io_fail_tmo=0 reconnect_delay=1.5s":                   "{2 0 off} {2 0 off}",
		"fast_io_fail_tmo=9999 reconnect_delay=0":                   "{1 600 off} {1 600 off}",
		"fast_io_fail_tmo=-1":                                       "write off",
		"fast_io_fail_tmo=soon":                                     "not auto, off or a time",
		"fast_io_fail_tmo=30 dev_loss_tmo=30":                       "must be below",
		"fast_io_fail_tmo=off dev_loss_tmo=601":                     "cannot exceed 600",
		"fast_io_fail_tmo=off dev_loss_tmo=off reconnect_delay=off": "cannot all be off",
	} {
		c, err := Load(Sources{Set: strings.Fields(strings.ReplaceAll(" "+given, " ", " kernel."))})
		if want[0] != '{' {
			check.ErrorHas(t, err, want)
			continue
		}
		check.NoError(t, err)
		check.Equal(t, fmt.Sprint(c.Kernel.Timers.For(false), c.Kernel.Timers.For(true)), want)
	}
}
