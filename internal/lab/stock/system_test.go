//go:build lab

package stock

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// system is a copy of the Debian root, on this machine. It has the working tree's package installed.
type system struct {
	t *testing.T
	// root is its directory, and kept the directory of the files for the lab.
	root, kept string
	// release names the lab's kernel.
	release string
}

func newSystem(t *testing.T, kept string) system {
	t.Helper()
	s := system{t: t, root: filepath.Join(t.TempDir(), "root"), kept: kept}
	check.NoError(t, os.RemoveAll(kept))
	check.NoError(t, os.MkdirAll(kept, 0o755))
	outside(t, "cp", "-a", outside(t, "./stockroot", "setup"), s.root)
	s.release = outside(t, "ls", s.path("/usr/lib/modules"))
	outside(t, "../../../packaging/build", "-o", s.path("/tmp"), "-f", "deb", "amd64")
	s.run("dpkg --install /tmp/*.deb; rm /tmp/*.deb")
	return s
}

func (s system) path(name string) string { return filepath.Join(s.root, name) }

// run runs a script in the system, stopping at its first failure.
func (s system) run(script string) string {
	s.t.Helper()
	return outside(s.t, "./stockroot", "chroot", s.root, "bash", "-eo", "pipefail", "-c", script)
}

func (s system) write(name, text string) {
	s.t.Helper()
	check.NoError(s.t, os.MkdirAll(filepath.Dir(s.path(name)), 0o755))
	check.NoError(s.t, os.WriteFile(s.path(name), []byte(text), 0o644))
}

// keep moves a file out of the system. The lab has it under its base name.
func (s system) keep(name string) {
	s.t.Helper()
	outside(s.t, "mv", s.path(name), s.kept)
}

// token is what a job leaves in /token.
const token = "written by the node"

const jobUnit = `[Unit]
After=multi-user.target remote-fs.target
SuccessAction=poweroff
FailureAction=poweroff

[Service]
Type=oneshot
ExecStart=bash -eo pipefail /job
StandardInput=tty

[Install]
WantedBy=graphical.target
`

// setJob makes the booted system run a script on its console, and power off.
// If the script succeeds, the system writes the token and says JOB DONE.
func (s system) setJob(script string) {
	s.t.Helper()
	s.write("/etc/systemd/system/job.service", jobUnit)
	s.write("/job", "trap 'echo JOB FAILED: $BASH_COMMAND' ERR\n"+script+"\necho "+token+" >/token; echo JOB DONE\n")
	s.run("systemctl enable job")
}

// useMultipath makes a map of every SRP disk, which holds its I/O while it has no path.
func (s system) useMultipath() {
	s.t.Helper()
	s.write("/etc/multipath.conf", "defaults {\n\tfind_multipaths greedy\n\tpolling_interval 2\n}\n"+
		"overrides {\n\tno_path_retry queue\n\tpath_grouping_policy multibus\n\tpath_selector \"round-robin 0\"\n}\n")
}
