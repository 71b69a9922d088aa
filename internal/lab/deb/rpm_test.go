//go:build lab

package deb

import (
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// rpmRoot is a scratch machine with a shell, because rpm runs a package's scripts inside it.
func rpmRoot(t *testing.T) root {
	t.Helper()
	r := root{t, t.TempDir()}
	r.write("run/systemd/system/.keep", "")
	for _, tool := range []string{"systemctl", "udevadm"} {
		r.addRecorder("bin/" + tool)
	}
	for _, tool := range []string{"sh", "rm", "grep", "readlink"} {
		run(t, "cp", "/bin/busybox", r.path("bin/"+tool))
	}
	return r
}

// rpm returns the calls that the package's scripts have made.
func (r root) rpm(args ...string) []string {
	r.t.Helper()
	r.write("calls", "")
	run(r.t, r.rpmCommand(args...)...)
	return r.calls()
}

func (r root) rpmCommand(args ...string) []string {
	return append([]string{"rpm", "--root", r.dir, "--nodeps"}, args...)
}

func TestSmokeRPMsRunTheDemo(t *testing.T) {
	for arch, emulator := range map[string][]string{"amd64": nil, "arm64": {"qemu-aarch64"}} {
		t.Run(arch, func(t *testing.T) {
			r := rpmRoot(t)
			check.DeepEqual(t, r.rpm("--install", "--ignorearch", rpms[arch]), []string{"systemctl daemon-reload"})
			wantDemo(t, append(slices.Clone(emulator), r.path("usr/bin/srpinit"))...)
			r.rpm("--verify", "--nouser", "--nogroup", "srpinit")
			licence := strings.TrimSpace(quiet(t, "rpm", "--query", "--licensefiles", "--package", rpms[arch]))
			run(t, "cmp", repository+"/LICENSE", r.path(licence))
		})
	}
}

func TestSmokeRPMUpgradeAndRemovalLeaveTheDisks(t *testing.T) {
	r := rpmRoot(t)
	r.rpm("--install", rpms["amd64"])
	etc := func() string { return quiet(t, "find", r.path("etc"), "!", "-type", "d", "-printf", "%P\n") }
	check.Equal(t, etc(), "") // nothing is enabled or configured

	run(t, "systemctl", "--root", r.dir, "enable", service, up)
	r.write("etc/srpinit/config.yaml", "")
	enabled := etc()
	r.write("run/udev/control", "")
	check.DeepEqual(t, r.rpm("--reinstall", rpms["amd64"]), []string{
		reloadRules, "systemctl daemon-reload", "systemctl try-restart srpinit.service",
	})
	check.Equal(t, etc(), enabled)
	check.DeepEqual(t, r.rpm("--erase", "srpinit"), []string{reloadRules, "systemctl daemon-reload"})
	check.Equal(t, etc(), "srpinit/config.yaml\n")
}
