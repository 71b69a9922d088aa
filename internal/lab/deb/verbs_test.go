//go:build lab

package deb

import (
	"bytes"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// installer changes the packages of a scratch machine, and returns the calls that their scripts have made.
type installer struct {
	root
	install, remove func() []string
	// refusedRemoval returns the output of a removal that must fail.
	refusedRemoval func() string
	// restart is the scripts' call for that.
	restart string
}

// inEachFormat gives a test a machine that has srpinit, and an installer for srpinit-verbs.
func inEachFormat(t *testing.T, test func(*testing.T, installer)) {
	t.Run("deb", func(t *testing.T) {
		r := install(t, hostArch)
		test(t, installer{
			root:           r,
			install:        func() []string { return r.dpkg("--force-depends", "--install", verbsPackage) },
			remove:         func() []string { return r.dpkg("--remove", "srpinit-verbs") },
			refusedRemoval: func() string { return refused(t, r.dpkgCommand("--remove", "srpinit-verbs")...) },
			restart:        "deb-systemd-invoke try-restart srpinit.service",
		})
	})
	t.Run("rpm", func(t *testing.T) {
		r := rpmRoot(t)
		r.rpm("--install", rpms[hostArch])
		test(t, installer{
			root:           r,
			install:        func() []string { return r.rpm("--upgrade", "--replacepkgs", verbsRPM) },
			remove:         func() []string { return r.rpm("--erase", "srpinit-verbs") },
			refusedRemoval: func() string { return refused(t, r.rpmCommand("--erase", "srpinit-verbs")...) },
			restart:        "systemctl try-restart srpinit.service",
		})
	})
}

// refused is run for a command that must fail. It returns all the output.
func refused(t *testing.T, words ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "env", words...).CombinedOutput()
	check.That(t, err != nil, "%q succeeds:\n%s", words, out)
	return string(out)
}

// runService makes a program the service's main process. The link has the text that Linux would give it.
func (r root) runService(program string) {
	r.t.Helper()
	r.write("proc/"+servicePID+"/.keep", "")
	run(r.t, "ln", "-sfn", program, r.path("proc/"+servicePID+"/exe"))
}

func TestSmokeVerbsPackagesRunTheDemo(t *testing.T) {
	inEachFormat(t, func(t *testing.T, m installer) {
		m.install()
		static, dynamic := m.path("usr/bin/srpinit"), m.path("usr/bin/srpinit-verbs")
		wantStatic(t, static)
		wantDemo(t, dynamic)
		libraries := quiet(t, "ldd", dynamic)
		check.That(t, strings.Contains(libraries, "libibverbs.so.1") && strings.Contains(libraries, "librdmacm.so.1"),
			"it links\n%s", libraries)
		check.Equal(t, strings.Fields(quiet(t, dynamic, "version"))[1], strings.Fields(quiet(t, static, "version"))[1])
		run(t, "cmp", m.path("usr/share/man/man8/srpinit.8.gz"), m.path("usr/share/man/man8/srpinit-verbs.8.gz"))

		m.remove()
		check.Equal(t, quiet(t, "find", m.dir, "-name", "srpinit-verbs", "-o", "-name", "srpinit*.d"), "")
	})
}

func TestSmokeVerbsPackagesNameWhatTheyNeed(t *testing.T) {
	version := strings.TrimSpace(quiet(t, "dpkg-deb", "--field", packages[hostArch], "Version"))
	for depends, wanted := range map[string][]string{
		quiet(t, "dpkg-deb", "--field", verbsPackage, "Depends"): {
			"srpinit (= " + version + ")", "ibverbs-providers", "libc6 (>= ", "libibverbs1 (>= ", "librdmacm1 (>= ",
		},
		quiet(t, "rpm", "--query", "--requires", "--package", verbsRPM): {
			"srpinit = " + version + "-1\n", "libibverbs\n", "libibverbs.so.1(IBVERBS_1.1)(64bit)\n",
			"librdmacm.so.1()(64bit)\n", "libc.so.6(GLIBC_",
		},
	} {
		for _, part := range wanted {
			check.That(t, strings.Contains(depends, part), "%q is missing from:\n%s", part, depends)
		}
	}
	check.Equal(t, strings.TrimSpace(quiet(t, "dpkg-deb", "--field", packages[hostArch], "Depends")), "")
}

func TestSmokeVerbsPackagesRestartOnlyAReplacedDaemon(t *testing.T) {
	inEachFormat(t, func(t *testing.T, m installer) {
		restarts := func(calls []string) bool {
			check.That(t, slices.Contains(calls, "systemctl daemon-reload"), "got %q", calls)
			others := slices.DeleteFunc(calls, func(call string) bool {
				return call == "systemctl daemon-reload" || strings.HasPrefix(call, "systemctl show ")
			})
			check.That(t, len(others) == 0 || slices.Equal(slices.Compact(others), []string{m.restart}), "got %q", others)
			return len(others) > 0
		}
		check.Equal(t, restarts(m.install()), false) // no service runs
		for program, want := range map[string]bool{
			"/usr/bin/srpinit":                 false,
			"/usr/bin/srpinit (deleted)":       false, // the main package has decided to keep it
			"/usr/bin/srpinit-verbs":           false, // the main package has restarted it already
			"/usr/bin/srpinit-verbs (deleted)": true,
		} {
			m.runService(program)
			check.That(t, restarts(m.install()) == want, "an upgrade beside %s", program)
			check.That(t, restarts(m.remove()) == want, "a removal beside %s", program)
			m.install()
		}
	})
}

func TestSmokeVerbsPackagesStayWhileASessionNeedsThem(t *testing.T) {
	inEachFormat(t, func(t *testing.T, m installer) {
		m.install()
		m.write("run/srpinit/sessions/srp0.json", `{"service":{"paths":[{"local":"192.0.2.3"}]}}`)
		m.write("run/srpinit/sessions/srp1.json", `{"service":{"paths":[{"adapter":"mlx5_0:1"}]}}`)
		m.install() // an upgrade is no removal
		out := m.refusedRemoval()
		check.That(t, strings.Contains(out, "sessions on RDMA adapters"), "got\n%s", out)
		run(t, "test", "-x", m.path("usr/bin/srpinit-verbs"))

		check.NoError(t, os.Remove(m.path("run/srpinit/sessions/srp1.json")))
		m.remove()
		run(t, "test", "!", "-e", m.path("usr/bin/srpinit-verbs"))
	})
}

func TestSmokeVerbsUnitsDifferOnlyInTheBinary(t *testing.T) {
	r := withSystemd(t)
	before := r.boot()
	r.dpkg("--force-depends", "--install", verbsPackage)
	after := r.boot()
	units := []string{service, up, down, last, watch}
	r.verify(units...)
	for _, unit := range units {
		want := strings.ReplaceAll(before.commands[unit], "/usr/bin/srpinit ", "/usr/bin/srpinit-verbs ")
		check.That(t, strings.Contains(want, "srpinit-verbs"), "%s runs %q", unit, want)
		check.Equal(t, after.commands[unit], want)
		check.DeepEqual(t, after.units[unit]["LimitMEMLOCK"], []string{"18446744073709551615"})
		// Nothing hides /dev/infiniband.
		u := after.units[unit]
		check.DeepEqual(t, slices.Concat(u["PrivateDevices"], u["DevicePolicy"]), []string{"no", "auto"})
	}
	run(t, "test", "!", "-e", r.path("lib/systemd/system/srpinit-root.service.d"))
}

func TestSmokeTheImageTakesOnlyTheStaticBinary(t *testing.T) {
	r := install(t, hostArch)
	r.dpkg("--force-depends", "--install", verbsPackage)
	for _, file := range []string{"modules.dep", "modules.builtin", "modules.order"} {
		r.write("lib/modules/1.0.0/"+file, "")
	}
	build := []string{r.path("usr/bin/srpinit-initramfs"), "-d", r.dir, "-k", "1.0.0", r.path("image")}
	run(t, build...)
	// The image is two archives, and cpio reads only the first.
	image, err := os.ReadFile(r.path("image"))
	check.NoError(t, err)
	static, err := os.ReadFile(r.path("usr/bin/srpinit"))
	check.NoError(t, err)
	check.That(t, bytes.Contains(image, static) && len(image) < len(static)+1<<20, "the image has %d bytes", len(image))

	run(t, "cp", r.path("usr/bin/srpinit-verbs"), r.path("usr/bin/srpinit"))
	out := refused(t, build...)
	check.That(t, strings.Contains(out, "needs shared libraries"), "got\n%s", out)
}
