// Package readme builds the Go program that README.md shows, for tests.
package readme

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

var program = regexp.MustCompile("(?s)```go\n(package main\n.*?)```")

// Build compiles the program in the README of the module at root, and returns the executable's path.
// The source is outside the module, so it cannot import an internal package.
func Build(t testing.TB, root string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(root, "README.md"))
	check.NoError(t, err)
	found := program.FindSubmatch(text)
	check.That(t, found != nil, "README.md shows no Go program")

	dir := t.TempDir()
	source := filepath.Join(dir, "main.go")
	executable := filepath.Join(dir, "disks")
	check.NoError(t, os.WriteFile(source, found[1], 0o600))
	build := exec.CommandContext(t.Context(), "go", "build", "-o", executable, source)
	build.Dir = root
	out, err := build.CombinedOutput()
	check.That(t, err == nil, "build the README's program: %v\n%s", err, out)
	return executable
}
