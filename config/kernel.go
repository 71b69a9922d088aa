package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Kernel tunes the hand-off to Linux's ib_srp.
type Kernel struct {
	// Options is the decimal add_target keys that were asked for. The others keep the kernel's defaults.
	Options map[string]int
	Timers  Timers
	// LoginTimeout bounds one attempt.
	LoginTimeout time.Duration
}

// Timer is a number of seconds, or one of the two constants.
type Timer int

const (
	// TimerOff never fires.
	TimerOff Timer = -1
	// TimerAuto leaves the choice to [Timers.For].
	TimerAuto Timer = -2
)

// String returns t as sysfs spells it.
func (t Timer) String() string {
	switch t {
	case TimerOff:
		return "off"
	case TimerAuto:
		return "auto"
	default:
		return strconv.Itoa(int(t))
	}
}

// Timers is what the kernel does when a path is lost: how often it
// reconnects, when it fails I/O, and when it removes the disks.
type Timers struct {
	ReconnectDelay Timer `json:"reconnect_delay"`
	FastIOFail     Timer `json:"fast_io_fail_tmo"`
	DevLoss        Timer `json:"dev_loss_tmo"`
}

// longestWait is the most that Linux lets I/O wait for a path.
const longestWait Timer = 600

// For replaces each TimerAuto. I/O waits for a path, unless severalPaths says that it can move
// to another. The disks stay, as nothing would bring them back. The obvious way to wait, with
// FastIOFail and DevLoss both off, makes Linux fail I/O at the first reconnect that fails.
func (t Timers) For(severalPaths bool) Timers {
	const reconnect, failFast = 5, 5
	if t.ReconnectDelay == TimerAuto {
		t.ReconnectDelay = reconnect
	}
	if t.DevLoss == TimerAuto {
		t.DevLoss = TimerOff
		if t.FastIOFail == TimerOff {
			t.DevLoss = longestWait
		}
	}
	if t.FastIOFail == TimerAuto {
		t.FastIOFail = longestWait
		if severalPaths {
			t.FastIOFail = failFast
		}
		if t.DevLoss != TimerOff && t.DevLoss <= t.FastIOFail {
			t.FastIOFail = TimerOff
		}
	}
	return t
}

// With returns t with the timers that later states. If they do not go together, later counts alone.
func (t Timers) With(later Timers) Timers {
	pick := func(old, stated Timer) Timer {
		if stated == TimerAuto {
			return old
		}
		return stated
	}
	t.ReconnectDelay = pick(t.ReconnectDelay, later.ReconnectDelay)
	t.FastIOFail = pick(t.FastIOFail, later.FastIOFail)
	t.DevLoss = pick(t.DevLoss, later.DevLoss)
	if t.check() != nil {
		return later
	}
	return t
}

// check refuses the combinations that the kernel would refuse only after the login.
func (t Timers) check() error {
	t = t.For(false)
	switch {
	case t == Timers{TimerOff, TimerOff, TimerOff}:
		return errors.New("kernel.reconnect_delay, kernel.fast_io_fail_tmo and kernel.dev_loss_tmo cannot all be off")
	case t.FastIOFail == TimerOff && t.DevLoss > longestWait:
		return fmt.Errorf("with kernel.fast_io_fail_tmo off, kernel.dev_loss_tmo cannot exceed %d s", longestWait)
	case t.DevLoss != TimerOff && t.FastIOFail >= t.DevLoss:
		return errors.New("kernel.fast_io_fail_tmo must be below kernel.dev_loss_tmo")
	}
	return nil
}

func (k *Kernel) tunables() []tunable {
	const year = 365 * 24 * 3600
	table := []tunable{
		duration("kernel.login_timeout", &k.LoginTimeout, 15*time.Second, 100*time.Millisecond, time.Hour),
		timer("kernel.reconnect_delay", &k.Timers.ReconnectDelay, 1, 3600),
		timer("kernel.fast_io_fail_tmo", &k.Timers.FastIOFail, 0, longestWait),
		timer("kernel.dev_loss_tmo", &k.Timers.DevLoss, 1, year),
	}
	k.Options = make(map[string]int)
	for _, key := range slices.Sorted(maps.Keys(optionRanges)) {
		var n int
		limits := optionRanges[key]
		option := ranged("kernel."+key, &n, 0, limits.min, limits.max, wholeNumber, parseWhole)
		table = append(table, tunable{option.key, "", func(value string) (clamped string, err error) {
			if value != "" {
				clamped, err = option.set(value)
				k.Options[key] = n
			}
			return clamped, err
		}})
	}
	return table
}

// timer takes bare seconds, as sysfs does, and durations, which it rounds up.
func timer(key string, field *Timer, least, most Timer) tunable {
	const kind = "auto, off or a time, such as 30 or 30s"
	seconds := ranged(key, field, 0, least, most, kind, func(s string) (int64, error) {
		if d, err := parseDuration(s); err == nil {
			return d/int64(time.Second) + min(1, d%int64(time.Second)), nil
		}
		return parseWhole(s)
	})
	return tunable{key, TimerAuto.String(), func(value string) (string, error) {
		for _, named := range []Timer{TimerAuto, TimerOff} {
			*field = named
			if strings.EqualFold(value, named.String()) {
				return "", nil
			}
		}
		if strings.HasPrefix(value, "-") { // -1 is off to the kernel's module, and clamping it would mean the opposite
			return "", fmt.Errorf("%.64q is negative; write off for never", value)
		}
		return seconds.set(value)
	}}
}

// generalTunable is one for both backends, with its value in the kernel's unit.
type generalTunable struct {
	key   string
	value int
}

// generalTunables returns them by the add_target key that each stands for.
func (c *Config) generalTunables() map[string]generalTunable {
	return map[string]generalTunable{
		"queue_size":     {"queue_depth", c.Session.QueueDepth},
		"max_sect":       {"max_transfer", c.Session.MaxTransfer / 512},
		"max_it_iu_size": {"message_size", c.Login.MessageSize},
		"tl_retry_count": {"path.retry_count", max(c.CM.RetryCount, optionRanges["tl_retry_count"].min)},
	}
}

// inherit passes on the general tunables that were given, unless the kernel's own key was too.
func (k *Kernel) inherit(c *Config, given func(key string) bool) {
	for key, general := range c.generalTunables() {
		if _, own := k.Options[key]; !own && given(general.key) {
			k.Options[key] = general.value
			if key == "tl_retry_count" && general.value != c.CM.RetryCount {
				c.Warnings = append(c.Warnings, fmt.Sprintf("path.retry_count: %d is too low for the kernel, whose sessions get %d",
					c.CM.RetryCount, general.value))
			}
		}
	}
}
