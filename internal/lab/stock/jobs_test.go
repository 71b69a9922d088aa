//go:build lab

package stock

import (
	"regexp"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// setJobs makes the booted system run the script that job= on the kernel command line names.
func (s system) setJobs(scripts map[string]string) {
	s.t.Helper()
	for name, script := range scripts {
		s.write("/jobs/"+name, script)
	}
	s.write("/etc/fstab", "UUID="+rootUUID+" / ext4 defaults 0 1\n")
	s.setJob(`. /jobs/$(grep -oP 'job=\K\w+' /proc/cmdline)`)
}

// killDaemon is a job. The root's daemon dies while none of the root is cached, and the job then needs the root.
const killDaemon = `old=$(cat /run/srpinit/daemon.lock); cat /proc/$old/cgroup
	sync; echo 3 >/proc/sys/vm/drop_caches; kill -9 $old
	cat /usr/bin/bash >/dev/null; test $(cat /run/srpinit/daemon.lock) != $old
	`

// checkRoot is a job. It shows that the root's sessions work, and outlast a logout.
const checkRoot = "srpinit logout --all; srpinit status --check; lsblk -nsro NAME,TYPE $(findmnt -nvo SOURCE /)\n"

// writeThroughAFault is a job. It writes and reads the root without a pause, until multipathd has failed a path.
const writeThroughAFault = `(while [ ! -e /run/enough ]; do
		head -c 256k /dev/urandom >/run/data
		dd if=/run/data of=/data bs=32k oflag=direct conv=fsync status=none
		dd if=/data bs=32k iflag=direct status=none | cmp - /run/data; touch /run/round
	done) &
	round() { rm -f /run/round; until [ -e /run/round ]; do kill -0 $!; sleep 0.2; done; }
	round; echo WRITING
	until [[ $(dmsetup status --target multipath) == *' F '* ]]; do round; done
	round; round; touch /run/enough; wait $!; multipath -l; sha256sum /run/data`

// wantToOutlastACable pulls the high cable under [writeThroughAFault], and checks what the target has stored.
// The cable stays out, so the shutdown too has a dead path.
func (l layout) wantToOutlastACable(t *testing.T, n *labtest.Node) {
	t.Helper()
	n.Expect("WRITING")
	labtest.Run(t, "srplab", "cable", "out", highCable)
	hash := n.Expect(`([0-9a-f]{64})  /run/data`)[1]
	n.Expect("JOB DONE", "reboot: Power down")
	check.That(t, !regexp.MustCompile(`I/O error.* dm-|Kernel panic|EXT4-fs error`).MatchString(n.Screen()),
		"an error has reached the root")
	labtest.WantText(t, l.onTarget(t, l.open, "debugfs -R 'cat data' $file?offset=$((offset << 20)) | sha256sum"), hash)
	l.wantClean(t)
}
