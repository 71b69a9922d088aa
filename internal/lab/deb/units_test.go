//go:build lab

package deb

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	service = "srpinit.service"
	up      = "srpinit-up.service"
	down    = "srpinit-down.service"
	last    = "srpinit-shutdown.service"
	watch   = "srpinit-shutdown-watch.service"
)

// withSystemd installs the package beside systemd's own units, and enables it.
func withSystemd(t *testing.T) root {
	r := install(t, "amd64")
	run(t, "cp", "-an", "/lib/systemd/system", r.path("lib/systemd"))
	run(t, "install", "-D", "/bin/sh", r.path("bin/sh"))
	run(t, "systemctl", "--root", r.dir, "enable", service, up, "remote-fs.target")
	return r
}

func (r root) verify(units ...string) {
	r.t.Helper()
	check.Equal(r.t, quiet(r.t, append([]string{
		"MANPATH=" + r.path("usr/share/man"), "systemd-analyze", "verify", "--recursive-errors=no", "--root", r.dir,
	}, units...)...), "")
}

func TestSmokeUnitsVerify(t *testing.T) { withSystemd(t).verify(service, up, down, last, watch) }

// plan is what systemd makes of the units at boot.
type plan struct {
	// units holds the values of each unit's properties.
	units map[string]map[string][]string
	// commands holds each unit's command lines, with their headings.
	commands map[string]string
	jobs     []string
}

func (r root) boot() plan {
	for dir := r.dir; dir != os.TempDir(); dir = filepath.Dir(dir) { // the test mode refuses root
		check.NoError(r.t, os.Chmod(dir, 0o755))
	}
	dump, log := run(r.t, "SYSTEMD_UNIT_PATH="+r.path("etc/systemd/system")+":"+r.path("lib/systemd/system"),
		"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "/lib/systemd/systemd", "--test", "--system",
		"--unit=multi-user.target", "--no-pager")
	check.That(r.t, !strings.Contains(log, "cycle"), "%s", log)
	units, jobs, _ := strings.Cut(dump, "-> By jobs:")
	p := plan{units: make(map[string]map[string][]string), commands: make(map[string]string)}
	for _, text := range strings.Split(units, "-> Unit ")[1:] {
		name, _, _ := strings.Cut(text, ":\n")
		p.commands[name] = strings.Join(regexp.MustCompile(`-> Exec.*|Command Line: .*`).FindAllString(text, -1), "\n")
		p.units[name] = make(map[string][]string)
		for _, m := range regexp.MustCompile(`(?m)^\t\t(\w+): (\S+)`).FindAllStringSubmatch(text, -1) {
			p.units[name][m[1]] = append(p.units[name][m[1]], m[2])
		}
	}
	for _, m := range regexp.MustCompile(`Action: (\S+) -> start`).FindAllStringSubmatch(jobs, -1) {
		p.jobs = append(p.jobs, m[1])
	}
	return p
}

func TestSmokeUnitsAreOrdered(t *testing.T) {
	r := withSystemd(t)
	// basic.target waits for /var, so a unit with the default dependencies would make a cycle.
	r.write("etc/systemd/system/var.mount",
		"[Mount]\nWhat=/dev/nbd0\nOptions=_netdev\n[Install]\nRequiredBy=remote-fs.target\n")
	run(t, "systemctl", "--root", r.dir, "enable", "var.mount")
	p := r.boot()

	// Each pair is ordered directly and has jobs, so shutdown is this in reverse.
	order := []string{
		"network-online.target", service, last, down, up, "remote-fs-pre.target", "var.mount", "remote-fs.target",
	}
	for i, unit := range order {
		check.That(t, slices.Contains(p.jobs, unit), "%s is not started", unit)
		check.That(t, i == 0 || slices.Contains(p.units[unit]["After"], order[i-1]),
			"%s is only after %q", unit, p.units[unit]["After"])
	}
	check.That(t, slices.Contains(p.units["remote-fs.target"]["After"], up),
		"remote-fs.target does not wait for the mounts")
	check.That(t, slices.Contains(p.jobs, watch), "%s is not started", watch)
	check.DeepEqual(t, p.units[watch]["Before"], []string{"shutdown.target"}) // so it is stopped at once
	for _, unit := range []string{service, up, down, last} {
		u := p.units[unit]
		check.That(t, slices.Contains(u["Conflicts"], "shutdown.target") && slices.Contains(u["Before"], "shutdown.target"),
			"shutdown does not wait for %s", unit)
		check.That(t, slices.Contains(u["After"], "local-fs.target"), "%s may mount below what is not mounted yet", unit)
		check.DeepEqual(t, slices.Concat(u["PrivateTmp"], u["ProtectSystem"], u["ProtectHome"]), []string{"no", "no", "no"})
	}
	for _, follower := range []string{"RequiredBy", "RequisiteOf", "BoundBy", "ConsistsOf", "PropagatesStopTo"} {
		check.That(t, len(p.units[service][follower]) == 0,
			"a restart of the daemon stops %q", p.units[service][follower])
	}
}
