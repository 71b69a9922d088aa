package config

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Rules says which services may be logged in to. The first that matches counts.
type Rules []Rule

// Rule matches the services that have every ID that it states.
type Rule struct {
	Allow     bool
	IDExt     *ioc.Extension
	IOCGUID   *mad.GUID
	ServiceID *connection.ServiceID
	DGID      *mad.GID
	PKey      *mad.PKey
	// Options is tuning keys for add_target, each as KEY=VALUE, as they were written.
	Options []string
	// Origin is where it was written.
	Origin string
}

// Admit reports whether a service may be logged in to, and returns the rule that says so, if one does.
// A service that the user has named needs no rule, and only a rule that states some ID can deny it.
func (rules Rules) Admit(t Target, named bool) (rule Rule, ok bool) {
	for _, r := range rules {
		if !r.matches(t) {
			continue
		}
		if named && !r.Allow && r.matchesAll() {
			break
		}
		return r, r.Allow
	}
	return Rule{}, named
}

func (r Rule) matches(t Target) bool {
	return fits(r.IDExt, t.IDExt) && fits(r.IOCGUID, t.IOCGUID) && fits(r.ServiceID, t.ServiceID) &&
		fits(r.DGID, t.DGID) && fits(r.PKey, t.PKey)
}

func fits[T comparable](stated *T, value T) bool { return stated == nil || *stated == value }

func (r Rule) matchesAll() bool {
	return r.IDExt == nil && r.IOCGUID == nil && r.ServiceID == nil && r.DGID == nil && r.PKey == nil
}

// Apply returns t with the rule's options, where t has none of its own.
func (r Rule) Apply(t Target) Target {
	own := t.Options
	t.Options = nil
	for _, option := range r.Options {
		key, value := usable(option)
		_ = t.setOption(key, value) // which leaves an empty one out
	}
	for key, n := range own {
		_ = t.setOption(key, fmt.Sprint(n))
	}
	return t
}

// usable returns an option with its value within the kernel's range. srp_daemon passes any digits on, or none.
func usable(option string) (key, value string) {
	key, value, _ = strings.Cut(option, "=")
	if n, err := strconv.ParseInt(value, 10, 64); err == nil {
		r := optionRanges[key]
		if clamped := min(max(n, int64(r.min)), int64(r.max)); clamped != n {
			value = fmt.Sprint(clamped)
		}
	}
	return key, value
}

// warnings names the options that [Rule.Apply] does not take as they were written.
func (rules Rules) warnings() (warnings []string) {
	for _, r := range rules {
		for _, option := range r.Options {
			if key, value := usable(option); value == "" {
				warnings = append(warnings, fmt.Sprintf("%s: %s has no value, so a login leaves it out", r.Origin, key))
			} else if option != key+"="+value {
				warnings = append(warnings, fmt.Sprintf("%s: %s is out of range, so a login takes %s", r.Origin, option, value))
			}
		}
	}
	return warnings
}

// set takes an ID or an option. An empty ID matches all.
func (r *Rule) set(key, value string) error {
	switch key {
	case "id_ext":
		return stated(&r.IDExt, value, hexid.Parse[ioc.Extension])
	case "ioc_guid":
		return stated(&r.IOCGUID, value, hexid.Parse[mad.GUID])
	case "service_id":
		return stated(&r.ServiceID, value, hexid.Parse[connection.ServiceID])
	case "dgid":
		return stated(&r.DGID, value, hexid.GID)
	case "pkey":
		return stated(&r.PKey, value, hexid.Parse[mad.PKey])
	}
	if _, known := optionRanges[key]; !known {
		return errors.New("a rule has no such key; it matches id_ext, ioc_guid, service_id, dgid and pkey, " +
			"and takes tuning keys such as queue_size")
	}
	r.Options = append(r.Options, key+"="+value)
	return new(Target).setOption(key, value)
}

func stated[T any](field **T, value string, parse func(string) (T, error)) error {
	*field = nil
	if value == "" {
		return nil
	}
	*field = new(T)
	return into(*field, parse)(value)
}
