//go:build lab

package deb

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestSmokeInstalledPackagesRunTheDemo(t *testing.T) {
	for arch, emulator := range map[string][]string{"amd64": nil, "arm64": {"qemu-aarch64"}} {
		t.Run(arch, func(t *testing.T) {
			r := install(t, arch)
			program := append(slices.Clone(emulator), r.path("usr/bin/srpinit"))
			wantDemo(t, program...)

			version := strings.TrimSpace(quiet(t, "dpkg-deb", "--field", packages[arch], "Version"))
			got := quiet(t, append(program, "version")...)
			check.That(t, strings.HasPrefix(got, "srpinit "+version+" ") && strings.Contains(got, "linux/"+arch),
				"package %s has %s", version, got)
			check.Equal(t, quiet(t, "dpkg", "--root", r.dir, "--verify", "srpinit"), "")

			copyright, err := os.ReadFile(r.path("usr/share/doc/srpinit/copyright"))
			check.NoError(t, err)
			check.That(t, strings.Contains(string(copyright), "The srpinit authors"), "the copyright file is %q", copyright)

			for _, name := range []string{"alerts.yml", "dashboard.json"} {
				run(t, "cmp", repository+"/packaging/monitoring/"+name, r.path("usr/share/srpinit/monitoring/"+name))
			}

			wantStatic(t, r.path("usr/bin/srpinit"))
			check.That(t, !strings.Contains(quiet(t, "go", "version", "-m", r.path("usr/bin/srpinit")), "md2man"),
				"it holds the generator of the man pages")
		})
	}
}

func TestSmokeGoInstallFromAClone(t *testing.T) {
	clone := t.TempDir()
	bin := t.TempDir()
	run(t, "git", "clone", "--quiet", repository, clone)
	run(t, "GOBIN="+bin, "CGO_ENABLED=0", "go", "install", "-C", clone, "./cmd/srpinit")
	wantDemo(t, filepath.Join(bin, "srpinit"))
}

func TestSmokeUpgradeAndRemovalLeaveTheDisks(t *testing.T) {
	r := install(t, "amd64")
	etc := func() string { return quiet(t, "find", r.path("etc"), "!", "-type", "d", "-printf", "%P\n") }
	check.Equal(t, etc(), "") // nothing is enabled or configured

	run(t, "systemctl", "--root", r.dir, "enable", "srpinit.service", "srpinit-up.service")
	r.write("etc/srpinit/config.yaml", "")
	enabled := etc()
	r.write("run/udev/control", "")
	check.DeepEqual(t, r.dpkg("--install", packages["amd64"]), []string{
		reloadRules, "systemctl daemon-reload", "deb-systemd-invoke try-restart srpinit.service",
	})
	check.DeepEqual(t, r.dpkg("--remove", "srpinit"), []string{reloadRules, "systemctl daemon-reload"})
	check.Equal(t, etc(), enabled)
	check.DeepEqual(t, r.dpkg("--purge", "srpinit"), nil)
	check.Equal(t, etc(), "srpinit/config.yaml\n")
}

func TestSmokeEveryCommandHasAManPage(t *testing.T) {
	r := install(t, "amd64")
	page := func(section, name string) string {
		return quiet(t, "LC_ALL=C.UTF-8", "MANWIDTH=200", "man", "--warnings", "--no-hyphenation", "--manpath",
			r.path("usr/share/man"), section, name)
	}
	program := r.path("usr/bin/srpinit")
	words := func(args ...string) []string {
		out, _ := run(t, append([]string{program, "__completeNoDesc"}, args...)...)
		return slices.DeleteFunc(strings.Fields(out), func(word string) bool { return word == "help" || word[0] == ':' })
	}
	commands := words("")
	overview := page("8", "srpinit")
	check.That(t, slices.Contains(commands, "login"), "got %q", commands)
	for _, command := range commands {
		check.That(t, strings.Contains(overview, "srpinit-"+command+"(8)"), "srpinit(8) does not name %s", command)
		text := page("8", "srpinit-"+command)
		for _, flag := range words(command, "--") {
			check.That(t, strings.Contains(text, flag), "srpinit-%s(8) lacks %s", command, flag)
		}
	}
	reference := page("5", "srpinit.yaml")
	for _, key := range words("list", "--set", "") {
		check.That(t, strings.Contains(reference, strings.TrimSuffix(key, "=")), "srpinit.yaml(5) lacks %s", key)
	}
}

func TestSmokeShellsComplete(t *testing.T) {
	r := install(t, "amd64")
	env := []string{
		"PATH=" + r.path("usr/bin") + ":" + os.Getenv("PATH"), "XDG_DATA_DIRS=" + r.path("usr/share"), "HOME=" + t.TempDir(),
	}
	for shell, script := range map[string]string{
		"bash": `. /usr/share/bash-completion/bash_completion; __load_completion srpinit
			COMP_LINE='srpinit login --frontend k' COMP_WORDS=($COMP_LINE) COMP_CWORD=3 COMP_POINT=${#COMP_LINE}
			__start_srpinit; echo "${COMPREPLY[@]}"`,
		"fish": `complete --do-complete 'srpinit login --frontend k'`,
		// zsh completes only on a terminal.
		"zsh": `zmodload zsh/zpty; zpty shell zsh -f
			zpty -w shell 'fpath+=($XDG_DATA_DIRS/zsh/vendor-completions); autoload compinit; compinit -uD; echo ready$?'
			zpty -r shell seen '*ready0*'
			zpty -w shell $'srpinit login --frontend k\t\C-aecho got$? \C-e end$?'
			zpty -r shell seen '*got0*end0*'; echo ${${seen##*--frontend }%% *}`,
	} {
		got, _ := run(t, append(env, "timeout", "60", shell, "-c", script)...)
		check.That(t, got == "kernel\n", "%s completes to %q", shell, got)
	}
}

func TestBuildsAreReproducibleAndVersionsRise(t *testing.T) {
	clone := func() string {
		dir := t.TempDir()
		run(t, "git", "clone", "--quiet", "--no-tags", repository, dir)
		return dir
	}
	// The main package needs no C compiler, and takes no tag from the environment.
	build := func(dir string) string {
		return strings.TrimSpace(quiet(t, "CC=false", "GOFLAGS=-tags=verbs", dir+"/packaging/build-deb", "amd64"))
	}
	dir := clone()
	files := []string{build(dir)}
	second := clone()
	run(t, "cmp", files[0], build(second))
	buildAll := func(dir string) []string { return strings.Fields(quiet(t, dir+"/packaging/build", "-V", "amd64")) }
	others := buildAll(second)
	check.Equal(t, len(others), 4)
	for i, file := range buildAll(dir) {
		run(t, "cmp", file, others[i])
	}

	for _, step := range []string{
		"tag v1.0.0-rc1", "commit --allow-empty -m next", "commit --allow-empty -m last", "tag v1.0.0",
	} {
		run(t, append([]string{"git", "-C", dir, "-c", "user.name=test", "-c", "user.email=test@example.org"},
			strings.Fields(step)...)...)
		files = append(files, build(dir))
	}
	version := func(file string) string { return regexp.MustCompile(`srpinit_(.*)_amd64`).FindStringSubmatch(file)[1] }
	for i, file := range files[1:] {
		run(t, "dpkg", "--compare-versions", version(files[i]), "lt", version(file))
		order := quiet(t, "rpm", "--eval", fmt.Sprintf("%%{lua: print(rpm.vercmp('%s', '%s'))}", version(files[i]),
			version(file)))
		check.Equal(t, order, "-1\n")
	}
	check.Equal(t, version(files[len(files)-1]), "1.0.0")
}

func TestLintianFindsNoError(t *testing.T) {
	run(t, "./setup", "lintian")
	run(t, "lintian", "--fail-on", "error", verbsPackage)
	for _, file := range packages {
		run(t, "lintian", "--fail-on", "error", file)
		// When it shows overrides, lintian 2.116 fails on those too.
		report, _ := run(t, "lintian", "--fail-on", "none", "--show-overrides", file)
		check.That(t, strings.Contains(report, "O: srpinit: statically-linked-binary"), "lintian says\n%s", report)
	}
}
