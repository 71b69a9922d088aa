// Package fakesys is a tree of files that stands in for sysfs, and for the ib_srp behind it, in tests.
// Its attributes have the formats of Linux 6.12.
package fakesys

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/mad"
)

// Tree is the directory that holds sys, dev and run.
type Tree string

// Put writes files below a directory of the tree. Each item is a name, a blank and a value.
func (t Tree) Put(dir string, items ...string) error {
	for _, item := range items {
		name, value, _ := strings.Cut(item, " ")
		path := filepath.Join(string(t), dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(path, []byte(value+"\n"), 0o600); err != nil {
			return err
		}
	}
	return nil
}

// Get returns a file's text, which is empty if there is none.
func (t Tree) Get(path string) string { return sysfs.At(string(t)).Text(path) }

// AddPort adds an active InfiniBand port, whose adapter has the GUID of the port less its number.
// Items replace its attributes.
func (t Tree) AddPort(p ibsrp.Port, lid mad.LID, gid mad.GID, items ...string) error {
	device := "sys/class/infiniband/" + p.Device
	return errors.Join(
		t.Put(device, "node_guid "+groups((gid.GUID()-mad.GUID(p.Number)).String())),
		t.Put(fmt.Sprintf("%s/ports/%d", device, p.Number), append([]string{
			"state 4: ACTIVE", "phys_state 5: LinkUp", "link_layer InfiniBand",
			fmt.Sprintf("lid 0x%x", lid), "sm_lid 0x1", "sm_sl 0",
			"gids/0 " + groups(gid.String()), "pkeys/0 0xffff", "pkeys/1 0x0000",
		}, items...)...))
}

func groups(digits string) string {
	return strings.Join(regexp.MustCompile(`....`).FindAllString(digits, -1), ":")
}
