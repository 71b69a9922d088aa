//go:build lab

package deb

import (
	"context"
	"debug/elf"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	repository = "../../.."
	builder    = repository + "/packaging/build"
	// reloadRules is what the packages' scripts do while udev runs.
	reloadRules = "udevadm control --reload"
	// hostArch is the only architecture of srpinit-verbs.
	hostArch = runtime.GOARCH
	// servicePID is what a scratch machine's systemctl shows, whatever it is asked.
	servicePID = "7"
)

// packages holds the Debian package of each architecture, and rpms the RPM.
var packages, rpms = make(map[string]string), make(map[string]string)

var verbsPackage, verbsRPM string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "deb-test-")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	const script = `./setup; ../verbs/setup; "$0" -V -o "$1"`
	build := exec.CommandContext(context.Background(), "sh", "-ec", script, builder, dir)
	if out, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v\n%s", err, out))
	}
	find := func(pattern string) string {
		files, _ := filepath.Glob(filepath.Join(dir, pattern))
		return files[0]
	}
	for arch, rpmArch := range map[string]string{"amd64": "x86_64", "arm64": "aarch64"} {
		packages[arch] = find("srpinit_*_" + arch + ".deb")
		rpms[arch] = find("srpinit-[0-9]*." + rpmArch + ".rpm")
	}
	verbsPackage, verbsRPM = find("srpinit-verbs_*.deb"), find("srpinit-verbs-*.rpm")
	m.Run()
}

// run runs words as env(1) does, so the first may set variables. The command must succeed.
func run(t *testing.T, words ...string) (stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	cmd := exec.CommandContext(t.Context(), "env", words...)
	cmd.Stdout, cmd.Stderr = &out, &errs
	err := cmd.Run()
	check.That(t, err == nil, "%q: %v\n%s%s", words, err, &out, &errs)
	return out.String(), errs.String()
}

// quiet is run for a command that must not warn either.
func quiet(t *testing.T, words ...string) string {
	t.Helper()
	stdout, stderr := run(t, words...)
	check.Equal(t, stderr, "")
	return stdout
}

// root is a scratch machine that seems to run systemd. Its service tools only record their calls.
type root struct {
	t   *testing.T
	dir string
}

func install(t *testing.T, arch string) root {
	t.Helper()
	r := root{t, t.TempDir()}
	for _, file := range []string{"var/lib/dpkg/status", "run/systemd/system/.keep", "calls"} {
		r.write(file, "")
	}
	for _, tool := range []string{"systemctl", "deb-systemd-invoke", "deb-systemd-helper", "udevadm", "srpinit"} {
		r.addRecorder("recorders/" + tool)
	}
	check.DeepEqual(t, r.dpkg("--install", packages[arch]), []string{"systemctl daemon-reload"})
	return r
}

func (r root) addRecorder(name string) {
	r.t.Helper()
	r.write(name, fmt.Sprintf(`#!/bin/sh
		echo %s "$@" >>"$DPKG_ROOT/calls"
		[ "$1" != show ] || echo %s`, filepath.Base(name), servicePID))
	check.NoError(r.t, os.Chmod(r.path(name), 0o755))
}

func (r root) path(name string) string { return filepath.Join(r.dir, name) }

func (r root) write(name, text string) {
	r.t.Helper()
	check.NoError(r.t, os.MkdirAll(filepath.Dir(r.path(name)), 0o755))
	check.NoError(r.t, os.WriteFile(r.path(name), []byte(text), 0o644))
}

// dpkg returns the calls that the package's scripts have made.
func (r root) dpkg(args ...string) []string {
	r.t.Helper()
	r.write("calls", "")
	run(r.t, r.dpkgCommand(args...)...)
	return r.calls()
}

func (r root) dpkgCommand(args ...string) []string {
	// --path-include overrides a container's dpkg.cfg, which drops the manuals.
	return append([]string{
		"PATH=" + r.path("recorders") + ":/usr/sbin:/usr/bin:/sbin:/bin", "dpkg", "--root", r.dir, "--log",
		r.path("dpkg.log"),
		"--force-script-chrootless", "--force-architecture", "--path-include=*",
	}, args...)
}

func (r root) calls() []string {
	r.t.Helper()
	calls, err := os.ReadFile(r.path("calls"))
	check.NoError(r.t, err)
	return strings.FieldsFunc(string(calls), func(c rune) bool { return c == '\n' })
}

func wantStatic(t *testing.T, program string) {
	t.Helper()
	binary, err := elf.Open(program)
	check.NoError(t, err)
	defer binary.Close()
	check.That(t, !slices.ContainsFunc(binary.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }),
		"%s is not static", program)
}

func wantDemo(t *testing.T, program ...string) {
	t.Helper()
	var result struct {
		Verified int `json:"bytes_verified"`
	}
	check.NoError(t, json.Unmarshal([]byte(quiet(t, append(program, "demo", "--json")...)), &result))
	check.Equal(t, result.Verified, 16<<20)
}
