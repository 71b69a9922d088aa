package kmod

import (
	"path"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

var (
	// configDirs is where modprobe looks. A file hides those of its name in the later directories.
	configDirs = []string{"etc", "run", "usr/local/lib", "usr/lib", "lib"}
	// blacklistKeys is the words of the kernel command line that list modules: modprobe's, the kernel's and dracut's.
	blacklistKeys = []string{"modprobe.blacklist", "module_blacklist", "rd.driver.blacklist"}
)

// Blacklisted reports whether the machine whose files are in root is set up not to load a module for its devices.
func Blacklisted(root, module string) bool {
	is := func(name string) bool { return plain(name) == plain(module) }
	proc := sysfs.At(root, "proc")
	for word := range strings.FieldsSeq(proc.Text("cmdline")) {
		key, list, _ := strings.Cut(strings.ReplaceAll(word, `"`, ""), "=")
		if slices.Contains(blacklistKeys, key) && slices.ContainsFunc(strings.Split(list, ","), is) {
			return true
		}
	}
	for line := range strings.Lines(configuration(root)) {
		if words := strings.Fields(line); len(words) >= 2 && is(words[1]) && forbids(words[0], words[2:]) {
			return true
		}
	}
	return proc.Text("sys/kernel/modules_disabled") == "1"
}

// forbids reports whether a command of modprobe.d keeps its module out.
func forbids(command string, arguments []string) bool {
	if command == "install" && len(arguments) > 0 {
		return slices.Contains([]string{"true", "false"}, path.Base(arguments[0]))
	}
	return command == "blacklist"
}

// configuration returns the text of all of modprobe's files, with one command on each line.
func configuration(root string) string {
	var names, texts []string
	for _, parent := range configDirs {
		dir := sysfs.At(root, parent, "modprobe.d")
		for _, name := range dir.List("", "*.conf") {
			if !slices.Contains(names, name) {
				names = append(names, name)
				texts = append(texts, dir.Text(name))
			}
		}
	}
	return strings.ReplaceAll(strings.Join(texts, "\n"), "\\\n", "")
}
