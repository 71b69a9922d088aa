package config

import (
	"fmt"
	"strings"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// These limits bound the time and memory that reading a file takes. All are our choice, and far above what a
// working file needs.
const (
	maxFileSize = 1 << 20
	// maxExpanded bounds the size of a file once YAML's aliases are expanded.
	maxExpanded = 8 * maxFileSize

	// maxDepth bounds nested brackets in TOML and JSON, and the parts of a dotted TOML key.
	maxDepth = 16
	// maxTOMLKeys bounds the different keys and headers. The parser compares each with all others of its table.
	maxTOMLKeys = 512
	// maxTOMLTables bounds the tables and lists. Each takes 2 bytes in the file, and hundreds in memory.
	maxTOMLTables = 1 << 17

	// maxYAMLIndent bounds the nesting of blocks. The parser searches the comments again for each block that ends.
	maxYAMLIndent = 128
	// maxYAMLTagBytes bounds all %TAG directives together. The parser copies a directive for each use.
	maxYAMLTagBytes = 256

	// maxEntries bounds the targets, and the mounts.
	maxEntries = 1024
	// maxAddresses and maxLUNs are for one target.
	maxAddresses = 64
	maxLUNs      = 1 << 16
	// maxRules bounds allow, and deny.
	maxRules = 1 << 16
)

var (
	errTooDeep = fmt.Errorf("the nesting exceeds the limit of %d levels", maxDepth)
	errTooMany = fmt.Errorf("the limit is %d", maxEntries)
)

// lineAt returns the number of the line that has the byte at offset.
func lineAt(text string, offset int) int { return 1 + strings.Count(text[:offset], "\n") }

// checkTOMLLimits refuses text that would be costly to parse. It leaves syntax errors to the parser.
func checkTOMLLimits(text string) error {
	s := tomlScanner{text: text, keys: make(map[string]bool)}
	for s.pos < len(text) {
		at := s.pos
		s.step()
		if err := s.check(); err != nil {
			return fmt.Errorf("line %d: %w", lineAt(text, at), err)
		}
	}
	return nil
}

// tomlScanner counts the brackets, keys and tables of a TOML file, outside its strings and comments.
// The parser's own syntax tree cannot serve, because building it is what overflows the stack.
type tomlScanner struct {
	text string
	pos  int

	start   int  // where the current key or value starts
	dots    int  // the dots since start
	inValue bool // whether the statement has had its "=", so that a bracket is not a header's

	depth, tables int
	keys          map[string]bool
}

// step moves past one string, comment or byte.
func (s *tomlScanner) step() {
	c := s.text[s.pos]
	switch c {
	case '"', '\'':
		s.pos += tomlStringLen(s.text[s.pos:])
		return
	case '#':
		comment, _, _ := strings.Cut(s.text[s.pos:], "\n")
		s.pos += len(comment)
		return
	case '.':
		s.dots++
	case '[', '{':
		s.depth++
		s.tables++
	case ']', '}':
		s.depth--
		if !s.inValue {
			s.addKey()
		}
	case '=':
		s.inValue = true
		s.addKey()
	case '\n':
		s.inValue = s.depth > 0
	}
	s.pos++
	if strings.IndexByte("[]{}=,\n", c) >= 0 {
		s.start, s.dots = s.pos, 0
	}
}

// addKey counts the key that ends at pos, and the tables that its dots create.
func (s *tomlScanner) addKey() {
	s.keys[strings.TrimSpace(s.text[s.start:s.pos])] = true
	s.tables += s.dots
}

func (s *tomlScanner) check() error {
	switch {
	case s.depth > maxDepth || s.dots >= maxDepth:
		return errTooDeep
	case len(s.keys) > maxTOMLKeys:
		return fmt.Errorf("the file exceeds the limit of %d different keys", maxTOMLKeys)
	case s.tables > maxTOMLTables:
		return fmt.Errorf("the file exceeds the limit of %d tables and lists", maxTOMLTables)
	}
	return nil
}

// tomlStringLen returns the length of the string that text starts with, including its quotes.
func tomlStringLen(text string) int {
	quote := text[0]
	delimiter := text[:1]
	if triple := strings.Repeat(delimiter, 3); strings.HasPrefix(text, triple) {
		delimiter = triple
	}
	multiline := len(delimiter) > 1
	for i := len(delimiter); i < len(text); i++ {
		switch {
		case text[i] == '\\' && quote == '"':
			i++
		case !multiline && (text[i] == quote || text[i] == '\n'):
			return i + 1
		case strings.HasPrefix(text[i:], delimiter):
			// The content may end in quotes, so the string ends with the last one.
			return len(text) - len(strings.TrimLeft(text[i:], text[:1]))
		}
	}
	return len(text)
}

// yamlIndent returns the width of a line's indentation, including the indicators that open further blocks.
func yamlIndent(line string) int {
	line, _, _ = strings.Cut(line, "#")
	line = strings.TrimRight(line, " \t")
	return len(line) - len(strings.TrimLeft(line, "\ufeff \t-?:"))
}

// isYAMLBreak reports whether r ends a line in YAML.
func isYAMLBreak(r rune) bool { return strings.ContainsRune("\n\r\u0085\u2028\u2029", r) }

var yamlTag = lazyregexp.New(`%TAG[ \t]+!\S*[ \t]+\S+`)

// checkYAMLLimits refuses text that would be costly to parse. The parser itself limits nested brackets.
func checkYAMLLimits(text string) error {
	number := 0
	for line := range strings.Lines(text) {
		number++
		for part := range strings.FieldsFuncSeq(line, isYAMLBreak) {
			if yamlIndent(part) > maxYAMLIndent {
				return fmt.Errorf("line %d: the indentation exceeds the limit of %d columns", number, maxYAMLIndent)
			}
		}
	}
	total := 0
	for _, match := range yamlTag.FindAllStringIndex(text, maxYAMLTagBytes) {
		total += match[1] - match[0]
		if total > maxYAMLTagBytes {
			return fmt.Errorf("line %d: the %%TAG directives exceed the limit of %d bytes",
				lineAt(text, match[0]), maxYAMLTagBytes)
		}
	}
	return nil
}
