package config

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/support/bytesize"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// tunable is one key. set stores a value, and returns what it stored if it had to clamp it.
type tunable struct {
	key, initial string
	set          func(value string) (clamped string, err error)
}

// tunables is the one table of keys, bound to c. docs/configuration.md explains each.
func (c *Config) tunables() []tunable {
	const ms, day, year = time.Millisecond, 24 * time.Hour, 365 * 24 * time.Hour
	return slices.Concat([]tunable{
		zeroIsLongest(duration("timeout", &c.Timeout, 90*time.Second, ms, year), year),
		choice("log_level", "info", c.setLogLevel),
		choice("via", "", func(v string) error {
			c.Via = v
			return nil
		}),
		choice("initiator_guid", "port", c.setGUID),
		choice("initiator_ext", "auto", c.setExt),
		choice("rules", "", func(string) error { return nil }), // only the one that counts is read
		choice("metrics", "", c.setMetrics),
		choice("multipath", string(MultipathAuto), c.setMultipath),

		duration("mad.timeout", &c.MAD.Timeout, defaults.MADTimeout, ms, time.Minute),
		duration("mad.max_timeout", &c.MAD.MaxTimeout, defaults.MADMaxTimeout, ms, time.Minute),
		count("mad.attempts", &c.MAD.Attempts, defaults.MADAttempts, 100),
		duration("mad.transfer_timeout", &c.MAD.TransferTimeout, defaults.RMPPTimeout, ms, time.Hour),
		size("mad.max_message", &c.MAD.MaxMessage, defaults.RMPPMaxMessage, 1<<10, 256<<20),
		count("sa.outstanding", &c.Discovery.SA.Outstanding, defaults.SAOutstanding, 64),
		duration("sa.timeout", &c.Discovery.SA.Timeout, defaults.SATimeout, ms, time.Hour),
		choice("discovery.method", "auto", c.setMethod),
		duration("discovery.rescan", &c.Discovery.Rescan, defaults.Rescan, time.Second, day),
		duration("cm.timeout", &c.CM.Timeout, defaults.CMTimeout, 4*ms, time.Minute),
		count("cm.attempts", &c.CM.Attempts, defaults.CMAttempts, 16),

		size("path.mtu", &c.MTU, 4096, 256, 4096),
		duration("path.timeout", &c.PathTimeout, defaults.PathTimeout, 100*ms, day),
		duration("path.ack_timeout", &c.CM.ACKTimeout, defaults.ACKTimeout, 4*ms, time.Minute),
		count("path.retry_count", &c.CM.RetryCount, defaults.RetryCount, 7),
		count("path.rnr_retry_count", &c.CM.RNRRetryCount, defaults.RetryCount, 7),
		ranged("path.traffic_class", &c.CM.TrafficClass, 0, 0, 255, wholeNumber, parseWhole),
		boolean("path.ecn", true, func(on bool) { c.NoECN = !on }),
		boolean("path.gso", true, func(on bool) { c.NoGSO = !on }),

		count("login.attempts", &c.Retry.Attempts, defaults.LoginAttempts, 10000),
		duration("login.backoff", &c.Retry.Backoff, defaults.LoginBackoff, ms, time.Minute),
		size("message_size", &c.Login.MessageSize, defaults.MaxIULen, srp.MinIULen, 64<<10),
		boolean("immediate_data", true, func(on bool) { c.Login.NoImmediateData = !on }),

		count("queue_depth", &c.Session.QueueDepth, defaults.QueueDepth, 4096),
		size("max_transfer", &c.Session.MaxTransfer, defaults.MaxTransfer, 4<<10, 32<<20),
		duration("command_timeout", &c.Session.CommandTimeout, defaults.CommandTimeout, 100*ms, day),
		boolean("write_through", false, func(on bool) { c.Session.WriteThrough = on }),
	}, c.Service.tunables(), c.Verbs.tunables(), c.Kernel.tunables())
}

func choice(key, initial string, set func(string) error) tunable {
	return tunable{key, initial, func(value string) (string, error) { return "", set(value) }}
}

func ranged[T ~uint8 | ~int | ~int64](
	key string, field *T, initial, least, most T, kind string, parse func(string) (int64, error),
) tunable {
	return tunable{key, fmt.Sprint(initial), func(value string) (string, error) {
		n, err := parse(value)
		if err != nil && !errors.Is(err, strconv.ErrRange) {
			return "", fmt.Errorf("%.64q is not %s", value, kind)
		}
		*field = T(min(max(n, int64(least)), int64(most)))
		if int64(*field) != n {
			return fmt.Sprint(*field), nil
		}
		return "", nil
	}}
}

func count(key string, field *int, initial, most int) tunable {
	return ranged(key, field, initial, 1, most, wholeNumber, parseWhole)
}

const wholeNumber = "a whole number"

func parseWhole(s string) (int64, error) { return strconv.ParseInt(s, 10, 64) }

func size(key string, field *int, initial, least, most int) tunable {
	return ranged(key, field, initial, least, most, "a size, such as 4096, 64k or 1MiB", bytesize.Parse)
}

func duration(key string, field *time.Duration, initial, least, most time.Duration) tunable {
	return ranged(key, field, initial, least, most, "a duration with a unit, such as 500ms or 30s", parseDuration)
}

func parseDuration(s string) (int64, error) {
	d, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(s, " ", "")))
	return int64(d), err
}

// zeroIsLongest makes a deadline of 0 mean the longest one.
func zeroIsLongest(t tunable, longest time.Duration) tunable {
	return tunable{t.key, t.initial, func(value string) (string, error) {
		if d, err := time.ParseDuration(value); err == nil && d == 0 {
			value = longest.String()
		}
		return t.set(value)
	}}
}

func (c *Config) setLogLevel(value string) (err error) {
	c.LogLevel, err = zerolog.ParseLevel(strings.Replace(strings.ToLower(value), "warning", "warn", 1))
	if err != nil || c.LogLevel < zerolog.TraceLevel || c.LogLevel > zerolog.ErrorLevel {
		return fmt.Errorf("%.64q is not debug, info, warn or error", value)
	}
	return nil
}

func boolean(key string, initial bool, set func(bool)) tunable {
	return choice(key, strconv.FormatBool(initial), func(value string) error {
		on, err := parseBool(value)
		set(on)
		return err
	})
}

func parseBool(value string) (bool, error) {
	switch strings.ToLower(value) {
	case "true", "yes", "y", "on", "1":
		return true, nil
	case "false", "no", "n", "off", "0":
		return false, nil
	}
	return false, fmt.Errorf("%.64q is not true or false", value)
}

func (c *Config) setMetrics(value string) error {
	if on, err := parseBool(value); value == "" || err == nil && !on {
		return nil
	}
	_, port, _ := net.SplitHostPort(value)
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return fmt.Errorf("%.64q is not off, or an address such as 127.0.0.1:9479", value)
	}
	c.Metrics = value
	return nil
}

func (c *Config) setMethod(value string) error {
	methods := map[string]ioc.Method{"auto": ioc.MethodAuto, "mask": ioc.MethodMask, "nodes": ioc.MethodNodes}
	method, known := methods[strings.ToLower(value)]
	c.Discovery.Method = method
	if !known {
		return fmt.Errorf("%.64q is not auto, mask or nodes", value)
	}
	return nil
}

func (c *Config) setGUID(value string) (err error) {
	c.UseNodeGUID = strings.EqualFold(value, "node")
	if c.UseNodeGUID || strings.EqualFold(value, "port") {
		return nil
	}
	c.Identity.GUID, err = hexid.Parse[mad.GUID](value)
	if c.Identity.GUID == 0 || err != nil {
		return fmt.Errorf("%.64q is not port, node or a nonzero GUID of up to 16 hex digits", value)
	}
	return nil
}

func (c *Config) setExt(value string) (err error) {
	source, named := map[string]login.ExtSource{
		"auto":        login.ExtFixed,
		"none":        login.ExtFixed,
		"target_guid": login.ExtTargetGUID,
		"reversed":    login.ExtReversed,
		"id_ext":      login.ExtIDExt,
	}[plainKey(value)]
	c.Identity.ExtSource = source
	if named {
		return nil
	}
	c.Identity.Ext, err = hexid.Parse[ioc.Extension](value)
	if err != nil {
		return fmt.Errorf("%.64q is not auto, none, target-guid, reversed, id-ext or up to 16 hex digits", value)
	}
	return nil
}
