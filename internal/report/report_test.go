package report

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func collectOne(t *testing.T, p Part) Outcome {
	t.Helper()
	return Collect(t.Context(), []Part{p}, time.Minute)[0]
}

func TestAStuckPartEndsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		defer close(release)
		stuck := Part{Name: "stuck", collect: func(_ context.Context, out *files) error {
			out.add("first", nil)
			<-release
			return nil
		}}
		sound := Part{Name: "sound", collect: func(context.Context, *files) error { return nil }}
		began := time.Now()
		outcomes := Collect(t.Context(), []Part{stuck, sound}, time.Minute)
		check.Equal(t, time.Since(began), time.Minute+lastWords)
		check.Equal(t, outcomes[0].State, Failed)
		check.Equal(t, outcomes[0].Note, "not finished after 1m0s")
		check.Equal(t, len(outcomes[0].files), 1)
		check.Equal(t, outcomes[1].State, Collected)
	})
}

func TestALargePartKeepsItsEnd(t *testing.T) {
	log := filepath.Join(t.TempDir(), "log")
	check.NoError(t, os.WriteFile(log, append(make([]byte, 3*maxSize), "the end"...), 0o600))
	for _, p := range []Part{File("log", log), Command{Args: []string{"cat", log}}.Part("log", "")} {
		o := collectOne(t, p)
		check.Equal(t, o.State, Collected)
		check.That(t, strings.HasPrefix(o.Note, "cut to"), "the note is %q", o.Note)
		check.Equal(t, len(o.files[0].content), maxSize)
		check.That(t, bytes.HasSuffix(o.files[0].content, []byte("the end")), "the end is missing")
	}
}

func TestAPipeIsNotOpened(t *testing.T) {
	pipe := filepath.Join(t.TempDir(), "pipe")
	check.NoError(t, unix.Mkfifo(pipe, 0o600))
	check.Equal(t, collectOne(t, File("pipe", pipe)).State, Absent)
	check.Equal(t, collectOne(t, tree("all", filepath.Dir(pipe), "*")).State, Absent)
}

func TestAVerdictIsNoFailure(t *testing.T) {
	for script, want := range map[string]State{
		"echo finding; exit 3":      Collected,
		"echo usage >&2; exit 2":    Failed,
		"echo finding; kill -9 $$ ": Failed,
	} {
		o := collectOne(t, Command{Args: []string{"sh", "-c", script}, Judges: true}.Part("doctor", ""))
		check.Equal(t, o.State, want)
		check.Equal(t, len(o.files), 1)
	}
}
