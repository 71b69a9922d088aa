package fakesys

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// AddLayer adds a device-mapper device, such as dm-0, on some lower devices.
func (t Tree) AddLayer(device, name, uuid string, lower ...string) error {
	items := []string{device + "/dm/name " + name, device + "/dm/uuid " + uuid, device + "/size 8"}
	for _, l := range lower {
		items = append(items, device+"/slaves/"+l, l+"/holders/"+device)
	}
	return errors.Join(t.Put("sys/class/block", items...), t.Put("dev", device))
}

// AddProgram installs one that appends its arguments to the file calls, and then runs a script in the tree.
func (t Tree) AddProgram(name, script string) error {
	err := t.Put("sbin", fmt.Sprintf("%s #!/bin/sh\ncd %s; echo \"$*\" >>calls\n%s", name, t, script))
	if err != nil {
		return err
	}
	return os.Chmod(filepath.Join(string(t), "sbin", name), 0o755)
}
