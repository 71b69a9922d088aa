// Package advice fits a failure's next step to the command that prints it.
//
// The packages below the command line word their advice for login and logout, and a daemon sends it to any
// client as text. So the flags in it are replaced last, by whatever does their job in this command.
package advice

import (
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// Command is what the reader of the advice can change.
type Command struct {
	// Flags is its flags without their dashes. Every command has --set.
	Flags []string
	// FollowsFile says that its targets are those of the config file.
	FollowsFile bool
}

// targetKeys is the flags of login that are also keys of a target in the config file.
var targetKeys = []string{"frontend", "socket", "id_ext", "pkey", "io_class", "read_only", "join"}

var (
	sentence = lazyregexp.New(`(?s).*?(\.(\s+|$)|\n|$)`)
	// clauseEnd includes the bar with which a log joins lines.
	clauseEnd = lazyregexp.New(`\.?(\n| \| )|[.;] |\.$`)
	// mention is a quoted command, which has flags of its own, or a flag and perhaps its value.
	mention = lazyregexp.New("`[^`]*`" +
		`|\B--([a-z][a-z-]*)(?: ([A-Z]{3,}|N|nbd|ublk|socket|target-guid|0100|ff00)\b)?`)
)

// Fit returns next with no flag that c lacks. What c cannot do in another way is left out.
func (c Command) Fit(next string) string {
	var fitted strings.Builder
	for _, s := range sentence.FindAllString(next, -1) {
		fitted.WriteString(c.fitSentence(s))
	}
	return strings.TrimSpace(fitted.String())
}

// FitMessage is [Command.Fit] for an error or a log message, in which advice may follow the cause.
// The first clause is that cause, and stays as it is.
func (c Command) FitMessage(message string) string {
	if !strings.Contains(message, "--") {
		return message
	}
	var fitted strings.Builder
	start, separator := 0, ""
	for _, end := range append(clauseEnd.FindAllStringIndex(message, -1), []int{len(message), len(message)}) {
		clause := message[start:end[0]]
		kept := clause
		if start > 0 {
			kept = c.fitAlternatives(clause)
		}
		if kept != "" || clause == "" {
			fitted.WriteString(separator + kept)
		}
		start, separator = end[1], message[end[0]:end[1]]
	}
	return fitted.String()
}

// fitAlternatives keeps those that c can follow.
func (c Command) fitAlternatives(text string) string {
	const or = ", or "
	var kept []string
	for alternative := range strings.SplitSeq(text, or) {
		fitted, possible := c.fitFlags(alternative)
		if possible {
			kept = append(kept, fitted)
		}
	}
	return strings.Join(kept, or)
}

// fitSentence keeps those of a sentence's alternatives that c can follow.
func (c Command) fitSentence(s string) string {
	body := strings.TrimRight(s, ". \n")
	fitted := c.fitAlternatives(body)
	switch fitted {
	case body:
		return s
	case "":
		return ""
	}
	return strings.ToUpper(fitted[:1]) + fitted[1:] + s[len(body):]
}

// fitFlags replaces the flags that c lacks. possible is false if one has no substitute.
func (c Command) fitFlags(text string) (fitted string, possible bool) {
	possible = true
	fitted = mention.ReplaceAllStringFunc(text, func(found string) string {
		parts := mention.FindStringSubmatch(found)
		flag, value := parts[1], parts[2]
		if flag == "" || flag == "set" || slices.Contains(c.Flags, flag) {
			return found
		}
		other := c.substitute(strings.ReplaceAll(flag, "-", "_"), value)
		possible = possible && other != ""
		return other
	})
	return fitted, possible
}

// substitute names the setting that does a flag's job, or nothing.
func (c Command) substitute(key, value string) string {
	tunable := slices.Contains(config.Keys(), key)
	switch {
	case tunable && value != "":
		return "--set " + key + "=" + value
	case tunable:
		return "the tunable `" + key + "`"
	case !c.FollowsFile || !slices.Contains(targetKeys, key):
		return ""
	case value != "":
		return "the target's key `" + key + ": " + value + "`"
	}
	return "the target's key `" + key + "`"
}
