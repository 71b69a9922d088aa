package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/session"
)

// links is the names that the daemon's devices have in /dev/disk/by-id, with any driver. It makes one link for each
// WWID itself. udev makes further ones, for the same devices, from the properties that links publishes.
type links struct {
	root string
	log  zerolog.Logger

	mu     sync.Mutex
	claims []*linkClaim
	// standing has the links to each node as of the last survey, or is nil before the first.
	standing map[string][]string
}

// namedDevice is a device that wants links.
type namedDevice struct {
	node string
	udev udevEntry
	// claims has one for each WWID. The first is for the one that every release knows.
	claims []*linkClaim
	// duplicate says that another device had that WWID first.
	duplicate bool
}

// linkClaim is a device's claim to the link of a WWID.
type linkClaim struct {
	*namedDevice
	link string
	// disk has that WWID.
	disk session.Info
	// linked says that the link leads to the device.
	linked bool
}

func newLinks(root string, log zerolog.Logger) *links { return &links{root: root, log: log} }

var unsafeInName = lazyregexp.New(`[^\w.:+=@-]`)

const linkDir = "/dev/disk/by-id/"

// linkOf returns the link that a disk with a WWID may have.
func linkOf(wwid string) string { return linkDir + "srp-" + unsafeInName.ReplaceAllString(wwid, "_") }

// nodeOf returns a device as its link spells it.
func nodeOf(device string) string { return "../../" + filepath.Base(device) }

// otherRecordedDisks returns the disks of all sessions that have or are about to get a block device, but for one LUN.
// A disk is there once for each of its WWIDs.
func (m *managedSession) otherRecordedDisks(records []*api.Record, lun uint64) (disks []session.Info) {
	for _, r := range records {
		for _, d := range r.Disks {
			if backend.Frontend(r.Frontend) != backend.Socket && (r.Name != m.record.Name || d.Number != lun) {
				disks = append(disks, underEachWWID(convert.RecordedDisk(r, d))...)
			}
		}
	}
	return disks
}

// underEachWWID returns a disk under its former WWID if that has another link, and then as it is.
func underEachWWID(disk session.Info, former string) []session.Info {
	if former == "" || linkOf(former) == linkOf(disk.WWID) {
		return []session.Info{disk}
	}
	released := disk
	released.WWID = former
	return []session.Info{released, disk}
}

// add gives a device its links, or says why not. Either way, it tells udev of the device.
// former is the disk's WWID in the first release, if that is another.
// recorded is the other disks, so that one whose clone has no device yet does not get a link for a moment.
func (l *links) add(disk session.Info, former, device string, takeOver bool, recorded []session.Info) (err error) {
	d := &namedDevice{node: nodeOf(device), udev: udevEntryOf(l.root, device)}
	for _, named := range underEachWWID(disk, former) {
		d.claims = append(d.claims, &linkClaim{namedDevice: d, link: linkOf(named.WWID), disk: named})
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	// Earlier claims with that node are left over if another program has removed a device.
	_ = l.removeLocked(func(c *linkClaim) bool { return c.node == d.node })
	l.dropOthersTo(d)
	first := d.claims[0]
	duplicate := len(l.claimsTo(first.link)) > 0
	hadLink, inherited := l.target(first.link) == d.node, d.udev.read()
	for _, claim := range d.claims {
		err = errors.Join(err, l.decide(claim, l.claimsTo(claim.link), takeOver, recorded))
	}
	l.claims = append(l.claims, d.claims...)

	if takeOver { // the order of the devices is not that of their arrival
		duplicate = strings.Contains(inherited, duplicateProperty)
	}
	d.duplicate = duplicate && !first.linked
	// A device that a predecessor has named is not new, even if that was a release which knew nothing of udev.
	neverNamed := first.linked && !hadLink && inherited == ""
	event := ueventChange
	if !takeOver || neverNamed {
		event = ueventAdd
	}
	l.publish(d, event)
	return err
}

// target returns the node that a link leads to, or "".
func (l *links) target(link string) string {
	node, _ := os.Readlink(filepath.Join(l.root, link))
	return node
}

// decide makes a new claim's link, or says why not. Of two devices for one disk, the first has the link, and keeps it
// in a takeover. Of two different disks that share a WWID, neither has it, since nobody has chosen between them.
func (l *links) decide(claim *linkClaim, others []*linkClaim, takeOver bool, recorded []session.Info) error {
	if claim.disk.WWID == "" {
		return errors.New("it has no WWID")
	}
	link := claim.link
	if clone := claim.cloneAmong(others, recorded); clone != "" {
		for _, c := range others {
			c.linked = false
			l.publish(c.namedDevice, ueventChange)
		}
		err := fmt.Errorf("%s is another disk with the same WWID, so neither has %s", clone, link)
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

// cloneAmong names a different disk with the WWID of c, or returns "".
func (c *linkClaim) cloneAmong(others []*linkClaim, recorded []session.Info) string {
	for _, other := range others {
		if backend.WWIDClash(c.disk, other.disk) {
			return filepath.Base(other.node)
		}
	}
	for _, other := range recorded {
		if backend.WWIDClash(c.disk, other) {
			return fmt.Sprint("LUN ", other.Number)
		}
	}
	return ""
}

// publish only logs a failure, as the device works without udev.
func (l *links) publish(d *namedDevice, event uevent) {
	properties := udevProperties(d.claims[0].disk, d.claims[0].linked, d.duplicate)
	if len(d.claims) > 1 && d.claims[1].linked {
		properties += secondLinkProperties(d.claims[1].disk.WWID)
	}
	if err := d.udev.publish(properties, event); err != nil {
		l.log.Warn().Err(err).Str("device", filepath.Base(d.node)).Msg("cannot describe the device to udev")
	}
}

// claimsTo returns the devices whose WWIDs give a link.
func (l *links) claimsTo(link string) (claims []*linkClaim) {
	for _, c := range l.claims {
		if c.link == link && c.disk.WWID != "" {
			claims = append(claims, c)
		}
	}
	return claims
}

func (c *linkClaim) isLinked() bool { return c.linked }

// survey notes the links that there are. Once is enough for all the devices that are added together.
// It removes those whose device has gone, as a new device could get that name long before it gets its own link.
func (l *links) survey() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.surveyLocked()
	for node, links := range l.standing {
		if node != nodeOf(node) {
			continue // srpinit did not make these
		}
		if _, err := os.Lstat(filepath.Join(l.root, linkDir, node)); !errors.Is(err, fs.ErrNotExist) {
			continue
		}
		for _, link := range links {
			if len(l.claimsTo(link)) == 0 {
				_ = l.unlink(link) // dropOthersTo tries again
			}
		}
	}
}

func (l *links) surveyLocked() {
	l.standing = make(map[string][]string)
	for _, name := range sysfs.At(l.root).List(linkDir, "srp-*") {
		node := l.target(linkDir + name)
		l.standing[node] = append(l.standing[node], linkDir+name)
	}
}

// dropOthersTo removes the unclaimed links to d. They are left over if another program has removed a device.
func (l *links) dropOthersTo(d *namedDevice) {
	if l.standing == nil {
		l.surveyLocked()
	}
	for _, link := range l.standing[d.node] {
		claimed := slices.ContainsFunc(d.claims, func(c *linkClaim) bool { return c.link == link })
		if l.target(link) == d.node && !claimed {
			_ = l.unlink(link) // if this fails, so does the new link
		}
	}
}

// leadsElsewhere reports whether a predecessor's link leads to a device other than node.
func (l *links) leadsElsewhere(link, node string) bool {
	return sysfs.At(l.root).Has(link) && l.target(link) != node
}

// symlinkAttempts is our choice. udev removes the directory with its last link, also just after we have made it.
const symlinkAttempts = 3

// symlink makes or replaces a link in one step.
func (l *links) symlink(link, node string) error {
	file := filepath.Join(l.root, link)
	draft := file + ".new"
	_ = os.Remove(draft) // a predecessor may have left one
	err := fs.ErrNotExist
	for attempt := 0; attempt < symlinkAttempts && errors.Is(err, fs.ErrNotExist); attempt++ {
		err = os.MkdirAll(filepath.Dir(file), 0o755)
		if err == nil {
			err = os.Symlink(node, draft)
		}
	}
	if err != nil {
		return fmt.Errorf("make %s: %w", link, err)
	}
	return os.Rename(draft, file)
}

func (l *links) unlink(link string) error { return removeIfThere(filepath.Join(l.root, link)) }

func removeIfThere(file string) error {
	err := os.Remove(file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// of returns the link of a WWID if that leads to a device, and otherwise "".
func (l *links) of(wwid, device string) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, c := range l.claimsTo(linkOf(wwid)) {
		if c.linked && c.node == nodeOf(device) {
			return c.link
		}
	}
	return ""
}

// remove forgets a device, and removes its links and its properties. No other device inherits a link.
func (l *links) remove(wwid, device string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.removeLocked(func(c *linkClaim) bool { return c.disk.WWID == wwid && c.node == nodeOf(device) })
}

func (l *links) removeLocked(matches func(*linkClaim) bool) error {
	i := slices.IndexFunc(l.claims, matches)
	if i < 0 {
		return nil
	}
	d := l.claims[i].namedDevice
	l.claims = slices.DeleteFunc(l.claims, func(c *linkClaim) bool { return c.namedDevice == d })
	err := d.udev.remove()
	for _, claim := range d.claims {
		if claim.linked {
			err = errors.Join(err, l.unlink(claim.link))
		}
	}
	return err
}

// dropOrphan removes what a predecessor has made for a device that has gone.
func (l *links) dropOrphan(wwid string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	dropStaleUdevEntries(l.root)
	link := linkOf(wwid)
	if !slices.ContainsFunc(l.claimsTo(link), (*linkClaim).isLinked) {
		_ = l.unlink(link) // there need not be one
	}
}
