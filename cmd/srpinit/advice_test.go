package main

import (
	"bytes"
	"errors"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/advice"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// findingsResult is a result that the guard has never heard of.
type findingsResult struct {
	Health *findingsJSON `json:"health"`
	sessionsResult
}

type findingsJSON struct {
	Findings []adviceJSON `json:"findings"`
}

type adviceJSON struct {
	Text string `json:"text"`
	Next string `json:"next,omitempty"`
}

func (findingsResult) writeText(io.Writer) {}

func TestEveryOutputFitsItsAdvice(t *testing.T) {
	const cause, next = "sdb is held", "Release it. --force goes on anyway."
	failure := errcode.Wrap(errcode.InUse, errors.New(cause), next)
	outputs := map[string]func(*app){
		"a failure":           func(a *app) { a.report(failure) },
		"advice in its cause": func(a *app) { a.report(errors.New(cause + ". " + next)) },
		"a warning":           func(a *app) { a.log.Warn().Msg(cause + ". " + next) },
		"a logged error":      func(a *app) { a.log.Warn().Err(errors.New(cause + "; " + next)).Send() },
		"a failure in JSON": func(a *app) {
			check.NoError(t, a.print(findingsResult{sessionsResult: describeSessions(nil, []error{failure})}))
		},
		"a finding": func(a *app) {
			check.NoError(t, a.print(findingsResult{Health: &findingsJSON{[]adviceJSON{{cause + ". " + next, next}}}}))
		},
	}
	for _, cmd := range new(app).rootCommand().Commands() {
		for name, write := range outputs {
			var out bytes.Buffer
			a := &app{stdout: &out, stderr: &out, json: true, command: describeCommand(cmd)}
			a.log = a.newLog(&out, 0)
			write(a)
			text := out.String()
			fits := strings.Contains(text, "--force") == hasFlag(cmd, "force")
			check.That(t, fits && strings.Contains(text, cause) && strings.Contains(text, "Release it"),
				"%s prints %s as:\n%s", cmd.Name(), name, text)
		}
	}
}

func hasFlag(cmd *cobra.Command, name string) bool { return name == "help" || cmd.Flag(name) != nil }

func anyHasFlag(cmd *cobra.Command, name string) bool {
	return hasFlag(cmd, name) ||
		slices.ContainsFunc(cmd.Commands(), func(child *cobra.Command) bool { return anyHasFlag(child, name) })
}

// sourceText is a string in the product's source. A part that is computed is an X.
type sourceText struct {
	place, text string
	// isCause says that it is the text of an error.
	isCause bool
}

func sourceTexts(t *testing.T) (texts []sourceText) {
	files := token.NewFileSet()
	err := filepath.WalkDir("../..", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case slices.Contains([]string{".git", "lab", "testutil", "testdata"}, entry.Name()) && entry.IsDir():
			return fs.SkipDir
		case !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go"):
			return nil
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		ast.Inspect(file, func(n ast.Node) bool {
			e, isExpr := n.(ast.Expr)
			if !isExpr {
				return true
			}
			call, isCall := e.(*ast.CallExpr)
			isCause := isCall && slices.Contains([]string{"errors.New", "fmt.Errorf"}, types.ExprString(call.Fun))
			if isCause {
				e = call.Args[0]
			}
			text := joinLiterals(e)
			if text != "X" {
				texts = append(texts, sourceText{files.Position(e.Pos()).String(), text, isCause})
			}
			return true
		})
		return nil
	})
	check.NoError(t, err)
	return texts
}

func joinLiterals(e ast.Expr) string {
	switch e := e.(type) {
	case *ast.BasicLit:
		if text, err := strconv.Unquote(e.Value); err == nil {
			return text
		}
	case *ast.BinaryExpr:
		if e.Op == token.ADD {
			return joinLiterals(e.X) + joinLiterals(e.Y)
		}
	}
	return "X"
}

var (
	// quotedCommand is one in quotes, or a line of an example.
	quotedCommand = regexp.MustCompile("(?m)(?:[`\"]|^  )srpinit ([a-z][^`\"\n|]*)")
	quoted        = regexp.MustCompile("`[^`]*`")
	flagName      = regexp.MustCompile(`(?:^|[ (])--([a-z][a-z-]*)`)
	setKey        = regexp.MustCompile(`--set ([a-z_.]+)=`)
)

func TestQuotedCommandsExist(t *testing.T) {
	root := new(app).rootCommand()
	checked := 0
	for _, s := range sourceTexts(t) {
		for _, line := range quotedCommand.FindAllStringSubmatch(s.text, -1) {
			cmd, rest, err := root.Find(strings.Fields(line[1]))
			isGroup := cmd.HasSubCommands() && len(rest) > 0 && !strings.HasPrefix(rest[0], "-")
			if err != nil || isGroup {
				t.Errorf("%s: there is no command `srpinit %s`", s.place, line[1])
				continue
			}
			for _, flag := range flagName.FindAllStringSubmatch(line[1], -1) {
				checked++
				if !hasFlag(cmd, flag[1]) {
					t.Errorf("%s: %s has no --%s", s.place, cmd.CommandPath(), flag[1])
				}
			}
		}
		for _, key := range setKey.FindAllStringSubmatch(s.text, -1) {
			if !slices.Contains(config.Keys(), key[1]) {
				t.Errorf("%s: there is no tunable %s", s.place, key[1])
			}
		}
	}
	check.That(t, checked >= 20, "only %d quoted flags were found", checked)
}

func TestMessagesNameRealFlags(t *testing.T) {
	root := new(app).rootCommand()
	for _, s := range sourceTexts(t) {
		text := quoted.ReplaceAllString(s.text, "")
		isProse := strings.Contains(text, " ") && !strings.Contains(text, "`") && !strings.Contains(text, `\`)
		for _, flag := range flagName.FindAllStringSubmatch(text, -1) {
			if isProse && !anyHasFlag(root, flag[1]) {
				t.Errorf("%s: no command has --%s", s.place, flag[1])
			}
		}
		// Any command may print an error of the packages below, and a cause is never left out.
		if s.isCause && !strings.HasPrefix(s.place, "../../cmd/") {
			for _, flag := range flagName.FindAllStringSubmatch(advice.Command{}.FitMessage(text), -1) {
				if !hasFlag(root, flag[1]) {
					t.Errorf("%s: the cause names --%s; move that to the hint", s.place, flag[1])
				}
			}
		}
	}
}
