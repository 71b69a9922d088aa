package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/srpinit/srpinit/internal/advice"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire"
)

// badInput is a failure of usage.
func badInput(err error, next string) error { return errcode.Wrap(errcode.BadInput, err, next) }

// reported is an error that has been printed, and only decides the exit code.
type reported struct{ error }

func (r reported) Unwrap() error { return r.error }

// report prints each failure's cause and the next step, whatever the log level.
func (a *app) report(failures ...error) {
	for _, err := range failures {
		next := errcode.Hint(err)
		text := "srpinit: " + a.advice().FitMessage(err.Error()) + "\n" + a.advice().Fit(next)
		var lines []string
		for line := range strings.Lines(text) {
			line = strings.TrimSpace(line)
			if line != "" {
				lines = append(lines, wire.Printable(line))
			}
		}
		fmt.Fprintln(a.stderr, strings.Join(lines, "\n  "))
	}
}

// failureJSON is a failure within a result.
type failureJSON struct {
	Error string `json:"error"`
	Next  string `json:"next,omitempty"`
	Code  int    `json:"code"`
}

func describeFailures(failures []error) []failureJSON {
	described := []failureJSON{}
	for _, err := range failures {
		described = append(described, failureJSON{err.Error(), errcode.Hint(err), exitCode(err)})
	}
	return described
}

// result is what a command prints: itself under --json, and otherwise text whose tabs make columns.
type result interface {
	writeText(w io.Writer)
}

func (a *app) encoder() *json.Encoder {
	encoder := json.NewEncoder(a.stdout)
	encoder.SetEscapeHTML(false)
	return encoder
}

func (a *app) print(r result) error {
	r = advice.FitResult(a.advice(), r)
	if a.json {
		encoder := a.encoder()
		encoder.SetIndent("", "  ")
		return encoder.Encode(r)
	}
	buffered := bufio.NewWriter(a.stdout) // a table writes each cell and each gap on its own
	table := tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)
	r.writeText(table)
	if err := table.Flush(); err != nil {
		return err
	}
	return buffered.Flush()
}

// conclude prints a result. Unless it is a success, the first failure, which has been reported, sets the exit code.
func (a *app) conclude(r result, success bool, failures []error) error {
	if err := a.print(r); err != nil || success {
		return err
	}
	return reported{failures[0]}
}
