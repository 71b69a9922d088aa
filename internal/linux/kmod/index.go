package kmod

import (
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Index is what depmod has recorded of the running kernel's modules. Each file is read once, when it is first needed.
// Without the files, there are no modules.
type Index struct {
	root string
	// directory is where the files are.
	directory                      func() string
	aliases, dependencies, builtIn func() string
}

// NewIndex returns the index of the machine whose lib and proc are in root.
func NewIndex(root string) *Index {
	x := &Index{root: root}
	x.directory = sync.OnceValue(func() string {
		modules := path.Join("lib/modules", sysfs.At(root, "proc/sys/kernel").Text("osrelease"))
		if !sysfs.At(root).Has(modules) && sysfs.At(root, "usr").Has(modules) {
			return path.Join(root, "usr", modules)
		}
		return path.Join(root, modules)
	})
	file := func(name string) func() string {
		return sync.OnceValue(func() string { return sysfs.At(x.directory()).Text(name) })
	}
	x.aliases, x.dependencies, x.builtIn = file("modules.alias"), file("modules.dep"), file("modules.builtin")
	return x
}

// patterns yields the pattern and the module of each alias.
func (x *Index) patterns(yield func(pattern, module string) bool) {
	for line := range strings.Lines(x.aliases()) {
		pattern, module, _ := strings.Cut(strings.TrimPrefix(line, "alias "), " ")
		if !yield(pattern, strings.TrimSpace(module)) {
			return
		}
	}
}

// Resolve returns the modules that have an alias.
func (x *Index) Resolve(alias string) (modules []string) {
	for pattern, module := range x.patterns {
		literal := strings.IndexAny(pattern, "*?[")
		if literal < 0 && pattern != alias || !strings.HasPrefix(alias, pattern[:max(literal, 0)]) {
			continue
		}
		if ok, _ := path.Match(pattern, alias); ok && !slices.Contains(modules, module) {
			modules = append(modules, module)
		}
	}
	return modules
}

// Serves reports whether a module drives any device on a bus.
func (x *Index) Serves(module, bus string) bool {
	for pattern, owner := range x.patterns {
		if owner == module && strings.HasPrefix(pattern, bus+":") {
			return true
		}
	}
	return false
}

// Files returns the file of a module, and then those of the modules that it needs.
// It returns nothing for a module that is missing or built in.
func (x *Index) Files(module string) []string {
	for line := range strings.Lines(x.dependencies()) {
		file, needed, _ := strings.Cut(line, ":")
		if Name(file) == plain(module) {
			return append([]string{file}, strings.Fields(needed)...)
		}
	}
	return nil
}

// fastestFirst puts the modules that are written for one architecture before the others.
func (x *Index) fastestFirst(modules []string) []string {
	var special, generic []string
	for _, module := range modules {
		if files := x.Files(module); len(files) > 0 && strings.Contains(files[0], "/arch/") {
			special = append(special, module)
		} else {
			generic = append(generic, module)
		}
	}
	return append(special, generic...)
}

func (x *Index) isBuiltIn(module string) bool {
	for file := range strings.Lines(x.builtIn()) {
		if Name(file) == plain(module) {
			return true
		}
	}
	return false
}

// Name returns the name of the module in a file.
func Name(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".")
	return plain(name)
}

// Alias returns the alias of the device in a sysfs directory. Not every bus has an attribute for it.
func Alias(device *sysfs.Dir) string { return sysfs.Event(device, "MODALIAS") }
