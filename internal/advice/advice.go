// Package advice fits a failure's next step to the command that prints it.
//
// The packages below the command line word their advice for login and logout, and a daemon sends it to any
// client as text. So the flags in it are replaced last, by whatever does their job in this command.
package advice

import (
	"regexp"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
)

// Command is what the reader of the advice can change.
type Command struct {
	// Flags is its flags without their dashes. Every command has --set.
	Flags []string
	// FollowsFile says that its targets are those of the config file.
	FollowsFile bool
}

// targetKeys is the flags of login that are also keys of a target in the config file.
var targetKeys = []string{"frontend", "socket", "id_ext", "pkey", "io_class", "read_only"}

var (
	sentence = regexp.MustCompile(`(?s).*?(\.(\s+|$)|\n|$)`)
	// mention is a quoted command, which has flags of its own, or a flag and perhaps its value.
	mention = regexp.MustCompile("`[^`]*`" +
		`|\B--([a-z][a-z-]*)(?: ([A-Z]{3,}|nbd|ublk|socket|target-guid|0100|ff00)\b)?`)
)

// Fit returns next with no flag that c lacks. What c cannot do in another way is left out.
func (c Command) Fit(next string) string {
	var fitted strings.Builder
	for _, s := range sentence.FindAllString(next, -1) {
		fitted.WriteString(c.fitSentence(s))
	}
	return strings.TrimSpace(fitted.String())
}

// fitSentence gives up the sentence's alternatives, from the last, until it can be followed.
func (c Command) fitSentence(s string) string {
	possible := true
	fitted := mention.ReplaceAllStringFunc(s, func(text string) string {
		parts := mention.FindStringSubmatch(text)
		flag, value := parts[1], parts[2]
		if flag == "" || flag == "set" || slices.Contains(c.Flags, flag) {
			return text
		}
		other := c.substitute(strings.ReplaceAll(flag, "-", "_"), value)
		possible = possible && other != ""
		return other
	})
	last := strings.LastIndex(s, ", or ")
	switch {
	case possible && strings.HasPrefix(s, "--"):
		return strings.ToUpper(fitted[:1]) + fitted[1:]
	case possible:
		return fitted
	case last >= 0:
		space := s[len(strings.TrimRight(s, " \n")):]
		return c.fitSentence(s[:last] + "." + space)
	}
	return ""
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
