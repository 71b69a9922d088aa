package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/session"
)

// links is the names in /dev/disk/by-id that the daemon has made, for devices of any driver.
type links struct {
	root string

	mu     sync.Mutex
	claims map[string][]*linkClaim // by link
}

// linkClaim is a device that has a link's WWID.
type linkClaim struct {
	node string
	disk session.Info
	// linked says that the link leads to it.
	linked bool
}

func newLinks(root string) *links { return &links{root: root, claims: make(map[string][]*linkClaim)} }

var unsafeInName = regexp.MustCompile(`[^\w.:+=@-]`)

const linkDir = "/dev/disk/by-id/"

// linkOf returns the link that a disk with a WWID may have.
func linkOf(wwid string) string { return linkDir + "srp-" + unsafeInName.ReplaceAllString(wwid, "_") }

// nodeOf returns a device as its link spells it.
func nodeOf(device string) string { return "../../" + filepath.Base(device) }

// add gives a device its link, or says why not. Of two devices for one disk, the first has the link, and keeps it in
// a takeover. Of two different disks that share a WWID, neither has it, since nobody has chosen between them.
func (l *links) add(disk session.Info, device string, takeOver bool) error {
	link := linkOf(disk.WWID)
	claim := &linkClaim{node: nodeOf(device), disk: disk}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dropOthersTo(claim.node, link)
	if disk.WWID == "" {
		return errors.New("it has no WWID")
	}
	others := l.claims[link]
	l.claims[link] = append(others, claim)
	clash := slices.IndexFunc(others, func(c *linkClaim) bool { return backend.WWIDClash(c.disk, disk) })
	if clash >= 0 {
		for _, c := range others {
			c.linked = false
		}
		other := filepath.Base(others[clash].node)
		err := fmt.Errorf("%s is another disk with the same WWID, so neither has %s", other, link)
		return errors.Join(err, l.unlink(link))
	}
	if slices.ContainsFunc(others, (*linkClaim).isLinked) || takeOver && l.leadsElsewhere(link, claim.node) {
		return fmt.Errorf("another session's device has %s", link)
	}
	if err := l.symlink(link, claim.node); err != nil {
		return err
	}
	claim.linked = true
	return nil
}

func (c *linkClaim) isLinked() bool { return c.linked }

// dropOthersTo removes all links to a node but one. They are left over if another program has removed a device.
func (l *links) dropOthersTo(node, keep string) {
	dir := sysfs.At(l.root, linkDir)
	for _, name := range dir.List("", "srp-*") {
		to, _ := os.Readlink(filepath.Join(dir.Path, name))
		if to == node && linkDir+name != keep {
			_ = l.unlink(linkDir + name) // if this fails, so does the new link
		}
	}
}

// leadsElsewhere reports whether a predecessor's link leads to a device other than node.
func (l *links) leadsElsewhere(link, node string) bool {
	file := filepath.Join(l.root, link)
	to, _ := os.Readlink(file)
	_, err := os.Stat(file)
	return err == nil && to != node
}

// symlink makes or replaces a link in one step.
func (l *links) symlink(link, node string) error {
	file := filepath.Join(l.root, link)
	if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
		return fmt.Errorf("create the directory of links: %w", err)
	}
	_ = os.Remove(file + ".new") // a predecessor may have left one
	if err := os.Symlink(node, file+".new"); err != nil {
		return err
	}
	return os.Rename(file+".new", file)
}

func (l *links) unlink(link string) error {
	err := os.Remove(filepath.Join(l.root, link))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// of returns the link that leads to a device, or "".
func (l *links) of(wwid, device string) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ofLocked(wwid, device)
}

func (l *links) ofLocked(wwid, device string) string {
	for _, c := range l.claims[linkOf(wwid)] {
		if c.linked && c.node == nodeOf(device) {
			return linkOf(wwid)
		}
	}
	return ""
}

// remove forgets a device, and removes its link. No other device inherits that.
func (l *links) remove(wwid, device string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	link := linkOf(wwid)
	linked := l.ofLocked(wwid, device) != ""
	l.claims[link] = slices.DeleteFunc(l.claims[link], func(c *linkClaim) bool { return c.node == nodeOf(device) })
	if len(l.claims[link]) == 0 {
		delete(l.claims, link)
	}
	if !linked {
		return nil
	}
	return l.unlink(link)
}

// dropOrphan removes a predecessor's link to a device that has gone.
func (l *links) dropOrphan(wwid string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	link := linkOf(wwid)
	if !slices.ContainsFunc(l.claims[link], (*linkClaim).isLinked) {
		_ = l.unlink(link) // there need not be one
	}
}
