package labtest

import (
	"io"
	"os"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// Node is the third guest, and its console.
type Node struct {
	t        testing.TB
	Keyboard io.Writer
	ended    chan struct{}

	mu     sync.Mutex
	screen []byte
	seen   int
}

func (n *Node) Write(b []byte) (int, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.screen = append(n.screen, b...)
	return len(b), nil
}

// nodeLife bounds a node's run. A distribution's boot, job and shutdown may take longer than one step.
const nodeLife = 2 * Patience

// PowerOn starts the node. It runs until it powers off, or the test ends.
func PowerOn(t testing.TB, initramfs, cmdline string, qemu ...string) *Node {
	t.Helper()
	n := &Node{t: t, ended: make(chan struct{})}
	cmd := commandFor(t, nodeLife, "srplab", append([]string{"node", initramfs, cmdline}, qemu...)...)
	cmd.Stdout = n
	if testing.Verbose() {
		cmd.Stdout = io.MultiWriter(n, os.Stdout)
	}
	cmd.Stderr = cmd.Stdout
	var err error
	n.Keyboard, err = cmd.StdinPipe()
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
	})
	return n
}

// Expect waits for each pattern in turn, and returns the last one's submatches.
func (n *Node) Expect(patterns ...string) (match []string) {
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
			case <-n.ended: // which nodeLife bounds
				ended = true
			case <-time.After(20 * time.Millisecond):
			}
		}
	}
	return match
}

// Screen returns all that the console has shown.
func (n *Node) Screen() string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return string(n.screen)
}

// WantPowerOff waits until the root's job is done, and the node has powered off without an error.
func (n *Node) WantPowerOff() {
	n.t.Helper()
	n.Expect("JOB DONE", "reboot: Power down")
	<-n.ended
	check.That(n.t, !regexp.MustCompile(`I/O error|Kernel panic|EXT4-fs error`).Match(n.screen),
		"the kernel has reported an error")
}
