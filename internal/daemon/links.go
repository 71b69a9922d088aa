package daemon

import (
	"cmp"
	"errors"
	"fmt"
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

func (l *links) add(wwid, path string) (string, error) {
	link := "/dev/disk/by-id/srp-" + unsafeInName.ReplaceAllString(wwid, "_")
	l.mu.Lock()
	defer l.mu.Unlock()
	if wwid == "" {
		return "", errors.New("it has no WWID")
	} else if l.made[link] {
		return "", fmt.Errorf("another session's device has %s", link)
	}
	file := filepath.Join(l.root, link)
	_ = os.Remove(file + ".new") // a predecessor may have left one
	if err := cmp.Or(os.MkdirAll(filepath.Dir(file), 0o755), os.Symlink("../../"+filepath.Base(path), file+".new"), os.Rename(file+".new", file)); err != nil {
		return "", err
	}
	l.made[link] = true
	return link, nil
}

func (l *links) remove(link string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if delete(l.made, link); link == "" || !sysfs.At(l.root).Has(link) {
		return nil
	}
	return os.Remove(filepath.Join(l.root, link))
}
