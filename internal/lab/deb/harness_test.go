//go:build lab

package deb

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	repository = "../../.."
	builder    = repository + "/packaging/build"
	// reloadRules is what the packages' scripts do while udev runs.
	reloadRules = "udevadm control --reload"
)

// packages holds the Debian package of each architecture, and rpms the RPM.
var packages, rpms = make(map[string]string), make(map[string]string)

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "deb-test-")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	build := exec.CommandContext(context.Background(), "sh", "-ec", `./setup; "$0" -o "$1"`, builder, dir)
	if out, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v\n%s", err, out))
	}
	for arch, rpmArch := range map[string]string{"amd64": "x86_64", "arm64": "aarch64"} {
		files, _ := filepath.Glob(filepath.Join(dir, "srpinit_*_"+arch+".deb"))
		packages[arch] = files[0]
		files, _ = filepath.Glob(filepath.Join(dir, "srpinit-*."+rpmArch+".rpm"))
		rpms[arch] = files[0]
	}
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
		r.write("recorders/"+tool, "#!/bin/sh\necho "+tool+` "$@" >>"$DPKG_ROOT/calls"`+"\n")
		check.NoError(t, os.Chmod(r.path("recorders/"+tool), 0o755))
	}
	check.DeepEqual(t, r.dpkg("--install", packages[arch]), []string{"systemctl daemon-reload"})
	return r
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
	// --path-include overrides a container's dpkg.cfg, which drops the manuals.
	run(r.t, append([]string{
		"PATH=" + r.path("recorders") + ":/usr/sbin:/usr/bin:/sbin:/bin", "dpkg", "--root", r.dir, "--log",
		r.path("dpkg.log"),
		"--force-script-chrootless", "--force-architecture", "--path-include=*",
	}, args...)...)
	return r.calls()
}

func (r root) calls() []string {
	r.t.Helper()
	calls, err := os.ReadFile(r.path("calls"))
	check.NoError(r.t, err)
	return strings.FieldsFunc(string(calls), func(c rune) bool { return c == '\n' })
}

func wantDemo(t *testing.T, program ...string) {
	t.Helper()
	var result struct {
		Verified int `json:"bytes_verified"`
	}
	check.NoError(t, json.Unmarshal([]byte(quiet(t, append(program, "demo", "--json")...)), &result))
	check.Equal(t, result.Verified, 16<<20)
}
