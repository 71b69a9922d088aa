package boot

import (
	"errors"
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
	// Ignored has a warning for each word that is another program's, and has srp. or an unclosed quote.
	Ignored []string
	// LoginOnly says that the task is [LogIn].
	LoginOnly bool
	// SoleRoot says that root= is a root path or dhcp, and so means the one file system on the boot's LUN.
	SoleRoot bool
}

func (c Cmdline) mountsRoot() bool { return !c.Kexec && !c.LoginOnly }

// Task is how far a boot goes.
type Task int

// The tasks.
const (
	// Mount ends with the root mounted, unless the command line asks for Kexec.
	Mount Task = iota
	// Kexec starts a kernel from the disks.
	Kexec
	// LogIn only attaches the disks, for an initramfs that does the rest.
	LogIn
)

// ParseCmdline is more lenient than [config.ParseCmdline]. It leaves it to the plan whether the boot needs a word,
// and does not read the root's words unless the task mounts it.
func ParseCmdline(line string, task Task) (c Cmdline, err error) {
	words, err := kernelargs.Split(line)
	unclosed := err
	quote, isQuote := errors.AsType[*kernelargs.QuoteError](err)
	if isQuote {
		c.Ignored = append(c.Ignored, "ignoring the end of the line: "+quote.Error())
	} else if err != nil {
		return c, err
	}
	c.Net, words = kernelargs.ParseNetwork(words)
	var withoutRoot, all []string
	for _, w := range words {
		if key, value, _ := w.Cut(); key == "root" {
			c.SoleRoot = value == "dhcp" || isRootPath(value)
		}
		switch {
		case isForeign(w):
			c.Ignored = append(c.Ignored, fmt.Sprintf("ignoring %.100s: srpinit has no such parameter or tunable", w))
			continue
		case task == LogIn && strings.HasPrefix(strings.ToLower(string(w)), "srp.kexec"):
			continue
		case !isAboutRoot(w):
			withoutRoot = append(withoutRoot, string(w))
		}
		all = append(all, string(w))
	}
	c.Cmdline, err = config.ParseCmdline(strings.Join(withoutRoot, " "))
	if err == nil && task == Mount && !c.Kexec {
		c.Cmdline, err = config.ParseCmdline(strings.Join(all, " "))
	}
	c.LoginOnly = task == LogIn
	c.Kexec = task == Kexec || task == Mount && c.Kexec
	if isQuote && slices.ContainsFunc(quote.Swallowed(), c.needs) {
		return Cmdline{}, unclosed
	}
	return c, err
}

func isRootPath(value string) bool { return strings.HasPrefix(strings.ToLower(value), "ib_srp:") }

// isAboutRoot reports whether only the mount of the root, or its init, needs a word.
func isAboutRoot(w kernelargs.Word) bool {
	key, value, _ := w.Cut()
	if key == "root" {
		return !isRootPath(value)
	}
	return key == "rootfstype" || key == "rootflags" || key == "init"
}

// needs reports whether a word may have an effect on this boot.
func (c Cmdline) needs(w kernelargs.Word) bool {
	key, _, _ := w.Cut()
	switch {
	case strings.HasPrefix(strings.ToLower(key), "srp."):
		return !isForeign(w)
	case key == "root" || key == "netroot":
		return true
	case key == "ro" || key == "rw" || isAboutRoot(w):
		return c.mountsRoot()
	}
	return !c.LoginOnly && w.ShapesNetwork()
}

var separators = strings.NewReplacer(".", "_", "-", "_")

// isForeign reports whether a word starts as ours do, and is neither one of them nor a misspelling of one.
// To pass a misspelling over could boot another LUN.
func isForeign(w kernelargs.Word) bool {
	key, _, _ := w.Cut()
	key, ours := strings.CutPrefix(strings.ToLower(key), "srp.")
	keys := slices.Concat(kernelargs.ParameterKeys(), config.Keys())
	return ours && !slices.ContainsFunc(keys, func(known string) bool {
		return resembles(separators.Replace(key), separators.Replace(known))
	})
}

// resembles allows two typos, if they leave most of the letters or only change their order.
func resembles(key, known string) bool {
	const mostTypos = 2
	letters := func(word string) []byte { return slices.Sorted(slices.Values([]byte(word))) }
	typos := levenshtein.ComputeDistance(key, known)
	return strings.HasPrefix(key, known[:1]) && typos <= mostTypos &&
		(2*typos < max(len(key), len(known)) || slices.Equal(letters(key), letters(known)))
}
