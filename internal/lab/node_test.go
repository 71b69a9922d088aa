//go:build lab

package lab

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// The third guest, which has no disk.
const (
	nodeIP   = "ip=192.0.2.4:::255.255.255.0:node:eth0:off "
	nodeRoot = " root=PARTLABEL=root rw"
)

func cache(t testing.TB) string { return strings.TrimSpace(run(t, "srplab", "cache")) }

// image builds an initramfs with the documented command, once for each set of options.
func image(t testing.TB, options ...string) string {
	t.Helper()
	path := filepath.Join(shared, fmt.Sprintf("initramfs%x", strings.Join(options, "")))
	if _, err := os.Stat(path); err != nil {
		script, _ := filepath.Abs("../../packaging/initramfs")
		kernel := cache(t) + "/kernel"
		release := strings.TrimSpace(run(t, "ls", kernel+"/lib/modules"))
		// A first build compiles u-root, which may outlast patience.
		build := exec.CommandContext(t.Context(), script,
			append(options, "-d", kernel, "-k", release, "-n", "-m", "virtio_net", path)...)
		build.Dir = shared
		out, err := build.CombinedOutput()
		check.That(t, err == nil, "build an image: %v\n%s", err, out)
	}
	return path
}

// makeDisk turns the directory root into the first partition of root.img.
func makeDisk(t testing.TB, mebibytes int) {
	t.Helper()
	run(t, "sh", "-ec", fmt.Sprintf(
		`rm -f root.img; truncate -s %dM root.img; printf 'label: gpt\nstart=2048,size=%dM,name=root\n' | sfdisk -q root.img
		mkfs.ext4 -qF -d root -E offset=1048576,lazy_itable_init=0 root.img %[2]dM`, mebibytes+2, mebibytes))
}

// busyboxRoot fills the directory root.
// Its init runs job, writes a token to a file, and powers off as busybox's own does.
func busyboxRoot(t testing.TB, job string) (token string) {
	t.Helper()
	token = fmt.Sprintf("%x", random(8))
	run(t, "sh", "-ec", "rm -rf root; mkdir -p root/bin root/sbin root/dev root/proc root/sys root/run; "+
		"cp /bin/busybox srpinit root/bin; ln -s /bin/script root/sbin/init")
	writeShared(t, "root/bin/script", fmt.Appendf(nil, `#!/bin/busybox sh
		echo REAL INIT >/dev/kmsg
		(set -e; %s
		echo %s >/token; echo JOB DONE)
		kill -TERM -1; mount -o remount,ro / && poweroff -f`, job, token))
	run(t, "chmod", "+x", "root/bin/script")
	return token
}

// wantCleanRoot checks the first partition of a disk's file.
func wantCleanRoot(t *testing.T, file, token string) {
	t.Helper()
	partition := file + "?offset=1048576"
	run(t, "e2fsck", "-fn", partition)
	check.That(t, !strings.Contains(run(t, "dumpe2fs", "-h", partition), "needs_recovery"), "the journal was left open")
	wantText(t, run(t, "debugfs", "-R", "cat token", partition), token)
}

func wantCleanLUN(t *testing.T, mebibytes int, token string) {
	t.Helper()
	on(t, "target", fmt.Sprintf("head -c %dM /run/guest/lun0.img >%s/stored", mebibytes+2, shared))
	wantCleanRoot(t, "stored", token)
}

// node is the third guest, and its console.
type node struct {
	t        testing.TB
	keyboard io.Writer
	ended    chan struct{}

	mu     sync.Mutex
	screen []byte
	seen   int
}

func (n *node) Write(b []byte) (int, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.screen = append(n.screen, b...)
	return len(b), nil
}

func powerOn(t testing.TB, initramfs, cmdline string, qemu ...string) *node {
	t.Helper()
	n := &node{t: t, ended: make(chan struct{})}
	cmd := command(t, "srplab", append([]string{"node", initramfs, cmdline}, qemu...)...)
	cmd.Stdout = n
	if testing.Verbose() {
		cmd.Stdout = io.MultiWriter(n, os.Stdout)
	}
	cmd.Stderr = cmd.Stdout
	var err error
	n.keyboard, err = cmd.StdinPipe()
	check.NoError(t, err)
	check.NoError(t, cmd.Start())
	go func() {
		_ = cmd.Wait()
		close(n.ended)
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		<-n.ended
		if t.Failed() && !testing.Verbose() {
			t.Logf("the console:\n%s", n.screen)
		}
		dropSessions(t)
	})
	return n
}

// dropSessions has the target forget the guests that have powered off, as none logs out of its root.
func dropSessions(t testing.TB) {
	t.Helper()
	on(t, "target", "echo 0 >"+portGroup+"/enable; echo 1 >"+portGroup+"/enable")
}

// expect waits for each pattern in turn, and returns the last one's submatches.
func (n *node) expect(patterns ...string) (match []string) {
	n.t.Helper()
	for _, pattern := range patterns {
		for re, ended := regexp.MustCompile(pattern), false; ; {
			n.mu.Lock()
			rest := string(n.screen[n.seen:])
			n.mu.Unlock()
			if at := re.FindStringIndex(rest); at != nil {
				n.seen += at[1]
				match = re.FindStringSubmatch(rest)
				break
			}
			check.That(n.t, !ended, "the guest has ended without %q", pattern)
			select {
			case <-n.ended: // which patience bounds
				ended = true
			case <-time.After(20 * time.Millisecond):
			}
		}
	}
	return match
}

func (n *node) wantPowerOff() {
	n.t.Helper()
	n.expect("JOB DONE", "reboot: Power down")
	<-n.ended
	check.That(n.t, !regexp.MustCompile(`I/O error|Kernel panic|EXT4-fs error`).Match(n.screen),
		"the kernel has reported an error")
}
