package fakehost

import (
	"fmt"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/doctor"
	"github.com/srpinit/srpinit/internal/doctor/identity"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// WantFailure checks err's code, and that its message or its hint has each part.
func WantFailure(t *testing.T, err error, kind errcode.Code, parts ...string) {
	t.Helper()
	got, next := errcode.Classify(err)
	check.That(t, got == kind, "got kind %d for %v, want %d", got, err, kind)
	for _, part := range parts {
		check.ErrorHas(t, fmt.Errorf("%w\n%s", err, next), part)
	}
}

// CaseOf returns the case for a TARGET that the config file calls name.
func CaseOf(t *testing.T, name, text string) doctor.Case {
	return doctor.Case{Name: name, Addresses: []string{text}, Paths: Parse(t, text)}
}

// Examine returns the checkup of one TARGET.
func Examine(t *testing.T, h *attach.Host, text string, login bool) doctor.Checkup {
	return doctor.Run(t.Context(), h, doctor.Exam{Cases: []doctor.Case{CaseOf(t, "", text)}, Login: login})[0]
}

// WantLast checks that a checkup fails at a step, as [WantFailure] describes.
func WantLast(t *testing.T, c doctor.Checkup, name doctor.StepName, kind errcode.Code, parts ...string) {
	t.Helper()
	last := c.Steps[len(c.Steps)-1]
	check.That(t, last.Name == name && last.Verdict == doctor.Broken, "got %+v, want it to fail at %s", c, name)
	WantFailure(t, c.Err(), kind, parts...)
}

// WantSteps checks that a checkup has no failure, and that its lines have parts.
func WantSteps(t *testing.T, c doctor.Checkup, parts ...string) {
	t.Helper()
	check.NoError(t, c.Err())
	var text string
	for _, s := range c.Steps {
		text += fmt.Sprintln(s.Name, s.Verdict, s.Detail)
	}
	for _, part := range parts {
		check.That(t, strings.Contains(text, part), "%q is missing from:\n%s", part, text)
	}
}

// Spellings returns each ACL name of id, after that of its software.
func Spellings(id identity.Identity) (names []string) {
	for _, n := range id.Names {
		names = append(names, n.Software+" "+n.Name)
	}
	return names
}
