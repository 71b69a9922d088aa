// Package lazyregexp has regular expressions for package variables. Each is compiled when it is first used.
// A process uses few of them, and compiling all would double the time of its initialisers.
package lazyregexp

import (
	"regexp"
	"sync"
)

// Regexp has those methods of [regexp.Regexp] that srpinit uses. They panic if the expression is invalid.
type Regexp struct {
	expression string
	compile    sync.Once
	compiled   *regexp.Regexp
}

var all []*Regexp

// New is only for the initialisation of package variables.
func New(expression string) *Regexp {
	r := &Regexp{expression: expression}
	all = append(all, r)
	return r
}

// CompileAll lets a test find an invalid expression that no other test uses.
func CompileAll() {
	for _, r := range all {
		r.get()
	}
}

func (r *Regexp) get() *regexp.Regexp {
	r.compile.Do(func() { r.compiled = regexp.MustCompile(r.expression) })
	return r.compiled
}

// MatchString is [regexp.Regexp.MatchString].
func (r *Regexp) MatchString(s string) bool { return r.get().MatchString(s) }

// FindString is [regexp.Regexp.FindString].
func (r *Regexp) FindString(s string) string { return r.get().FindString(s) }

// FindStringSubmatch is [regexp.Regexp.FindStringSubmatch].
func (r *Regexp) FindStringSubmatch(s string) []string { return r.get().FindStringSubmatch(s) }

// FindAllString is [regexp.Regexp.FindAllString].
func (r *Regexp) FindAllString(s string, n int) []string { return r.get().FindAllString(s, n) }

// FindAllStringIndex is [regexp.Regexp.FindAllStringIndex].
func (r *Regexp) FindAllStringIndex(s string, n int) [][]int {
	return r.get().FindAllStringIndex(s, n)
}

// FindAllStringSubmatch is [regexp.Regexp.FindAllStringSubmatch].
func (r *Regexp) FindAllStringSubmatch(s string, n int) [][]string {
	return r.get().FindAllStringSubmatch(s, n)
}

// ReplaceAll is [regexp.Regexp.ReplaceAll].
func (r *Regexp) ReplaceAll(b, with []byte) []byte { return r.get().ReplaceAll(b, with) }

// ReplaceAllString is [regexp.Regexp.ReplaceAllString].
func (r *Regexp) ReplaceAllString(s, with string) string {
	return r.get().ReplaceAllString(s, with)
}

// ReplaceAllStringFunc is [regexp.Regexp.ReplaceAllStringFunc].
func (r *Regexp) ReplaceAllStringFunc(s string, with func(string) string) string {
	return r.get().ReplaceAllStringFunc(s, with)
}
