package boot

import (
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/support/kernelargs"
)

// Cmdline is a kernel command line as a boot reads it. Net takes the place of IPs and BootMAC.
type Cmdline struct {
	config.Cmdline
	Net kernelargs.Network
	// Ignored has a warning for each srp. word that is another program's.
	Ignored []string
}

// ParseCmdline is more lenient than [config.ParseCmdline]. It leaves it to the plan whether the boot needs a word.
func ParseCmdline(line string) (c Cmdline, err error) {
	words, err := kernelargs.Split(line)
	if err != nil {
		return c, err
	}
	// Such a word may have swallowed others, so it is never passed over.
	if i := slices.IndexFunc(words, kernelargs.Word.Unclosed); i >= 0 {
		return c, fmt.Errorf("the kernel command line: the quote in %.64q is not closed", words[i])
	}
	c.Net, words = kernelargs.ParseNetwork(words)
	var kept []string
	for _, w := range words {
		if isForeign(w) {
			c.Ignored = append(c.Ignored, fmt.Sprintf("ignoring %.100s: srpinit has no such parameter or tunable", w))
		} else {
			kept = append(kept, string(w))
		}
	}
	c.Cmdline, err = config.ParseCmdline(strings.Join(kept, " "))
	return c, err
}

var (
	// parameters is the srp. words that are not tunables.
	parameters = []string{"target", "frontend", "lun", "luns", "rxe", "kexec"}
	separators = strings.NewReplacer(".", "_", "-", "_")
)

// isForeign reports whether a word starts as ours do, and is neither one of them nor a misspelling of one.
// To pass a misspelling over could boot another LUN.
func isForeign(w kernelargs.Word) bool {
	const mostTypos = 2
	key, _, _ := w.Cut()
	key, ours := strings.CutPrefix(strings.ToLower(key), "srp.")
	return ours && !slices.ContainsFunc(slices.Concat(parameters, config.Keys()), func(known string) bool {
		return strings.HasPrefix(key, known[:1]) &&
			levenshtein.ComputeDistance(separators.Replace(known), separators.Replace(key)) <= mostTypos
	})
}
