package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"sync"

	"github.com/srpinit/srpinit/internal/sysfs"
)

// links is the names in /dev/disk/by-id that the service has made, for devices of any driver.
type links struct {
	root string

	mu   sync.Mutex
	made map[string]bool
}

var unsafeInName = regexp.MustCompile(`[^\w.:+=@-]`)

const linkDir = "/dev/disk/by-id/"

func linkOf(wwid string) string { return linkDir + "srp-" + unsafeInName.ReplaceAllString(wwid, "_") }

func (l *links) add(wwid, path string) (string, error) {
	link, node := linkOf(wwid), "../../"+filepath.Base(path)
	l.mu.Lock()
	defer l.mu.Unlock()
	dir := sysfs.At(l.root, linkDir)
	for _, name := range dir.List("", "srp-*") { // another program may have removed a device that had this name
		if to, _ := os.Readlink(filepath.Join(dir.Path, name)); to == node && linkDir+name != link {
			_ = os.Remove(filepath.Join(dir.Path, name)) // if this fails, so does the new link
		}
	}
	if wwid == "" {
		return "", errors.New("it has no WWID")
	} else if l.made[link] {
		return "", fmt.Errorf("another session's device has %s", link)
	}
	file := filepath.Join(l.root, link)
	_ = os.Remove(file + ".new") // a predecessor may have left one
	if err := cmp.Or(os.MkdirAll(filepath.Dir(file), 0o755), os.Symlink(node, file+".new"), os.Rename(file+".new", file)); err != nil {
		return "", err
	}
	l.made[link] = true
	return link, nil
}

func (l *links) remove(link string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if delete(l.made, link); link == "" {
		return nil
	}
	if err := os.Remove(filepath.Join(l.root, link)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// dropOrphan removes a predecessor's link to a device that has gone.
func (l *links) dropOrphan(wwid string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if link := linkOf(wwid); !l.made[link] {
		_ = os.Remove(filepath.Join(l.root, link)) // there need not be one
	}
}
