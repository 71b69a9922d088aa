package config

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

var (
	// ruleStart is the verdict. srp_daemon reads only its first letter, and needs no blank after that.
	ruleStart = lazyregexp.New(`(?i)^(allow\b|deny\b|disallow\b|a|d)`)

	// These are values that srp_daemon takes, and no other source does.
	anyOption = lazyregexp.New(`^\d{0,16}$`)
	longPKey  = lazyregexp.New(`(?i)^[0-9a-f]{5,9}$`)
	shortGID  = lazyregexp.New(`(?i)^[0-9a-f]{1,31}$`)
)

// ReadRules reads an srp_daemon.conf. The result ends in a rule that allows everything, as no match does there.
func ReadRules(path string) (Rules, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	return parseRules(path, text)
}

func (c *Config) readRules(path string, previous *Config) (err error) {
	c.RulesFile, err = filepath.Abs(path)
	switch {
	case err != nil:
	case previous == nil || !isPipe(path):
		c.FileRules, err = ReadRules(path)
	case previous.RulesFile == c.RulesFile:
		c.FileRules = previous.FileRules
	default: // it may have been drained, and no rules allow everything
		err = errPipe(path)
	}
	return err
}

func isPipe(path string) bool {
	info, err := os.Stat(path)
	return err == nil && !info.Mode().IsRegular() && !info.IsDir()
}

func errPipe(path string) error {
	return fmt.Errorf("%s is not a regular file, so it can be read only at the start", path)
}

func parseRules(path, text string) (rules Rules, err error) {
	for i, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		line = strings.TrimSpace(line)
		if line == "" {
			continue
		}
		r, err := parseRule(line)
		r.Origin = fmt.Sprintf("%s:%d", path, i+1)
		if err != nil {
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
	isSeparator := func(c rune) bool { return c == ',' || c == ' ' || c == '\t' }
	for item := range strings.FieldsFuncSeq(line[len(verdict):], isSeparator) {
		key, value, ok := strings.Cut(item, "=")
		if !ok {
			return r, fmt.Errorf("%.64q is not KEY=VALUE", item)
		}
		if err := r.setAsSrpDaemon(strings.ToLower(key), value); err != nil {
			return r, fmt.Errorf("key %.64q: %w", key, err)
		}
	}
	if !r.Allow {
		r.Options = nil
	}
	return r, nil
}

func (r *Rule) setAsSrpDaemon(key, value string) error {
	_, option := optionRanges[key]
	switch {
	case option && !anyOption.MatchString(value):
		return fmt.Errorf("%.64q is not a decimal number of up to 16 digits", value)
	case option:
		r.Options = append(r.Options, key+"="+value)
		return nil
	case key == "pkey" && longPKey.MatchString(value): // only the low 16 bits count
		value = value[len(value)-4:]
	case key == "dgid" && shortGID.MatchString(value): // 16 digits of prefix, then the GUID, each a number
		half := min(len(value), 16)
		value = fmt.Sprintf("%016s%016s", value[:half], value[half:])
	}
	return r.set(key, value)
}
