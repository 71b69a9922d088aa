package main

import (
	"fmt"
	"io"
	"strings"
)

// rescanResult is the sessions as a rescan has left them.
type rescanResult struct{ sessionsResult }

func (r rescanResult) writeText(w io.Writer) {
	if len(r.Sessions) == 0 && len(r.Failures) == 0 {
		fmt.Fprintln(w, noSession)
	}
	for _, s := range r.Sessions {
		fmt.Fprintln(w, strings.Join(s.summary(), "\n"))
		s.writeDisks(w)
	}
}
