// Package kmod loads kernel modules.
package kmod

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"

	"github.com/u-root/u-root/pkg/kmodule"

	"github.com/srpinit/srpinit/internal/sysfs"
)

// Load loads a module and those that it needs. It prefers the kernel's own
// helper, which applies the options in /etc/modprobe.d; an initramfs may have none.
func Load(ctx context.Context, name string) error {
	helper, err := exec.LookPath(sysfs.At("/proc/sys/kernel").Text("modprobe"))
	if err != nil {
		err = kmodule.Probe(name, "")
	} else if out, failure := exec.CommandContext(ctx, helper, name).CombinedOutput(); failure != nil {
		err = fmt.Errorf("%s (%w)", bytes.TrimSpace(out), failure)
	}
	if err != nil {
		return fmt.Errorf("load the module %s: %w", name, err)
	}
	return nil
}
