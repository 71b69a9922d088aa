// Package packaging_test runs the packages' scripts on a scratch machine, whose programs are scripts too.
package packaging_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

type machine struct {
	t    *testing.T
	root string
}

// path makes the directory that a file is in.
func (m machine) path(name string) string {
	m.t.Helper()
	path := filepath.Join(m.root, name)
	check.NoError(m.t, os.MkdirAll(filepath.Dir(path), 0o755))
	return path
}

func (m machine) write(name, text string) {
	m.t.Helper()
	check.NoError(m.t, os.WriteFile(m.path(name), []byte(text), 0o755))
}

func (m machine) install(program, script string) {
	m.t.Helper()
	m.write("usr/bin/"+program, "#!/bin/sh\n"+script+"\n")
}

// run returns the output of a script, once all that the script has started has ended.
func (m machine) run(script string, args ...string) string {
	m.t.Helper()
	cmd := exec.CommandContext(m.t.Context(), "sh", append([]string{script}, args...)...)
	cmd.Env = []string{"DPKG_ROOT=" + m.root, "PATH=" + m.path("usr/bin") + ":" + os.Getenv("PATH")}
	out, err := cmd.CombinedOutput()
	check.That(m.t, err == nil, "%s: %v\n%s", script, err, out)
	return string(out)
}

func TestAnUpgradeKeepsADaemonThatCannotBeReplaced(t *testing.T) {
	m := machine{t, t.TempDir()}
	m.write("run/systemd/system/.keep", "")
	m.install("systemctl", `[ "$1" = daemon-reload ] || echo systemctl "$@"`)
	m.install("deb-systemd-invoke", `echo "$@"`)
	upgrade := func() string { return m.run("deb/postinst", "configure", "0.1.0") }
	const restart = "try-restart srpinit.service\n"

	m.write("sys/block/nbd0/pid", "") // another program's
	check.Equal(t, upgrade(), restart)

	for _, name := range []string{"nbd1", "nbd2", "ublkb0"} {
		check.NoError(t, os.Symlink("../../"+name, m.path("dev/disk/by-id/srp-"+name)))
	}
	m.write("sys/block/nbd1/pid", "")
	m.write("sys/block/nbd1/backend", "")
	check.Equal(t, upgrade(), restart)

	m.write("sys/block/nbd2/pid", "")
	out := upgrade()
	check.That(t, strings.Contains(out, "would lose /dev/nbd2") && !strings.Contains(out, restart), "got %q", out)
	const start = "systemctl start --no-block srpinit-shutdown.service srpinit-shutdown-watch.service\n"
	check.That(t, strings.Contains(out, start), "got %q", out)

	var pid syscall.Stat_t
	check.NoError(t, syscall.Stat(m.path("sys/block/nbd2/pid"), &pid))
	check.NoError(t, os.Symlink("backend", m.path(fmt.Sprint("run/srpinit/nbd/nbd2.", pid.Ino))))
	check.Equal(t, upgrade(), restart)
}

func TestInitramfsToolsKeepsTryingASlowInterface(t *testing.T) {
	script, err := os.ReadFile("initramfs-tools/init-premount")
	check.NoError(t, err)
	for _, other := range []string{"quick", "dead"} {
		m := machine{t, t.TempDir()}
		moved := string(script)
		for _, dir := range []string{"/scripts/", "/proc/", "/usr/bin/", "/run/", "/etc/", "/conf/", "/tmp/"} {
			moved = strings.ReplaceAll(moved, dir, "$DPKG_ROOT"+dir)
		}
		m.write("init-premount", moved)
		m.write("run/.keep", "")
		m.write("tmp/.keep", "")
		m.write("proc/cmdline", "ip=:::::slow:dhcp ip=:::::"+other+":dhcp")
		m.write("scripts/functions", "wait_for_udev() { :; }; panic() { echo $1; }; configure_networking() { echo last; }")
		m.install("ipconfig", `cd "$DPKG_ROOT/run"
			case $3 in
			*quick*) : >net-quick.conf ;;
			*slow*) if [ -e tried ]; then : >net-slow.conf; else : >tried; exit 1; fi ;;
			*) exit 1 ;;
			esac`)
		m.install("srpinit", `case $* in
			*--json*) echo '"needs_ip": true' ;;
			*) timeout 60 sh -c 'until [ -e "$DPKG_ROOT/run/net-slow.conf" ]; do sleep 0.05; done' && echo attached ;;
			esac`)
		check.Equal(t, m.run(m.path("init-premount")), "attached\n")
	}
}
