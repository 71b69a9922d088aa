// Package docs_test checks the manual's links and line lengths.
package docs_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

var (
	codeBlock = regexp.MustCompile("(?ms)^ *```.*?^ *```$")
	heading   = regexp.MustCompile(`(?m)^#+ (.*)$`)
	link      = regexp.MustCompile(`\]\(([^)]+)\)`)
	// notInAnchor is what GitHub drops from a heading to make its anchor.
	notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
)

// pages returns the text of each page without its code blocks, by its path from this directory.
func pages(t *testing.T) map[string]string {
	t.Helper()
	texts := make(map[string]string)
	for _, pattern := range []string{"../*.md", "../docs/*.md"} {
		names, err := filepath.Glob(pattern)
		check.NoError(t, err)
		for _, name := range names {
			text, err := os.ReadFile(name)
			check.NoError(t, err)
			texts[name] = codeBlock.ReplaceAllString(string(text), "")
		}
	}
	return texts
}

func hasAnchor(text, anchor string) bool {
	for _, match := range heading.FindAllStringSubmatch(text, -1) {
		words := notInAnchor.ReplaceAllString(strings.ToLower(match[1]), "")
		if strings.ReplaceAll(words, " ", "-") == anchor {
			return true
		}
	}
	return false
}

func TestLinksResolve(t *testing.T) {
	texts := pages(t)
	for name, text := range texts {
		for _, match := range link.FindAllStringSubmatch(text, -1) {
			if strings.Contains(match[1], "://") {
				continue
			}
			file, anchor, _ := strings.Cut(match[1], "#")
			target := name
			if file != "" {
				target = filepath.Join(filepath.Dir(name), file)
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to %s: %v", name, match[1], err)
			} else if anchor != "" && !hasAnchor(texts[target], anchor) {
				t.Errorf("%s links to %s: there is no such heading", name, match[1])
			}
		}
	}
}

func TestREADMEListsEveryPage(t *testing.T) {
	texts := pages(t)
	for name := range texts {
		page := strings.TrimPrefix(name, "../")
		if page != "README.md" && !strings.Contains(texts["../README.md"], "]("+page+")") {
			t.Errorf("README.md does not link to %s", page)
		}
	}
}

func TestProseLinesAreShort(t *testing.T) {
	for name, text := range pages(t) {
		for line := range strings.SplitSeq(text, "\n") {
			if !strings.HasPrefix(line, "|") && utf8.RuneCountInString(line) > 120 {
				t.Errorf("%s has a line of over 120 characters: %s", name, line)
			}
		}
	}
}
