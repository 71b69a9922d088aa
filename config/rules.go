package config

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/hexid"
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
// A service that the user has named needs no rule, and yields only to one that states some ID.
func (rules Rules) Admit(t Target, named bool) (rule Rule, ok bool) {
	for _, r := range rules {
		if !fits(r.IDExt, t.IDExt) || !fits(r.IOCGUID, t.IOCGUID) || !fits(r.ServiceID, t.ServiceID) || !fits(r.DGID, t.DGID) || !fits(r.PKey, t.PKey) {
			continue
		}
		if named && !r.Allow && r.matchesAll() {
			break
		}
		return r, r.Allow
	}
	return Rule{}, named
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
		key, value, _ := strings.Cut(option, "=")
		_ = t.setOption(key, value) // set has checked it
	}
	for key, n := range own {
		_ = t.setOption(key, fmt.Sprint(n))
	}
	return t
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
		if len(value) > 4 && strings.Trim(value[:len(value)-4], "0") == "" {
			value = value[len(value)-4:]
		}
		return stated(&r.PKey, value, hexid.Parse[mad.PKey])
	}
	if _, known := optionRanges[key]; !known {
		return errors.New("a rule has no such key; it matches id_ext, ioc_guid, service_id, dgid and pkey, and takes tuning keys such as queue_size")
	}
	r.Options = append(r.Options, key+"="+value)
	return new(Target).setOption(key, value)
}

func stated[T any](field **T, value string, parse func(string) (T, error)) error {
	if *field = nil; value == "" {
		return nil
	}
	*field = new(T)
	return into(*field, parse)(value)
}

// ruleStart is the verdict. srp_daemon reads only its first letter, and needs no blank after that.
var ruleStart = regexp.MustCompile(`(?i)^(allow\b|deny\b|disallow\b|a|d)`)

// ReadRules reads an srp_daemon.conf. The result ends in a rule that allows everything, as no match does there.
func ReadRules(path string) (rules Rules, err error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	for i, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		if line = strings.TrimSpace(line); line == "" {
			continue
		}
		r, err := parseRule(line)
		if r.Origin = fmt.Sprintf("%s:%d", path, i+1); err != nil {
			return nil, fmt.Errorf("%s: %w", r.Origin, err)
		}
		rules = append(rules, r)
	}
	return append(rules, Rule{Allow: true, Origin: path + ", where no rule matches"}), nil
}

func parseRule(line string) (r Rule, err error) {
	verdict := ruleStart.FindString(line)
	if verdict == "" {
		return r, fmt.Errorf("%.64q starts with none of a (allow), d (deny) and #", line)
	}
	r.Allow = strings.EqualFold(verdict[:1], "a")
	for item := range strings.FieldsFuncSeq(line[len(verdict):], func(c rune) bool { return c == ',' || c == ' ' || c == '\t' }) {
		key, value, ok := strings.Cut(item, "=")
		if !ok {
			return r, fmt.Errorf("%.64q is not KEY=VALUE", item)
		}
		if err := r.set(strings.ToLower(key), value); err != nil {
			return r, fmt.Errorf("key %.64q: %w", key, err)
		}
	}
	return r, nil
}
