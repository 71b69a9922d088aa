// Package kmod loads kernel modules.
package kmod

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Load loads a module and those that it needs. It prefers the kernel's own
// helper, which applies the options in /etc/modprobe.d; an initramfs may have none.
func Load(ctx context.Context, name string) error {
	helper, err := exec.LookPath(sysfs.At("/proc/sys/kernel").Text("modprobe"))
	if err != nil {
		err = probe(name)
	} else if out, failure := exec.CommandContext(ctx, helper, name).CombinedOutput(); failure != nil {
		err = fmt.Errorf("%s (%w)", bytes.TrimSpace(out), failure)
	}
	if err != nil {
		return fmt.Errorf("load the module %s: %w", name, err)
	}
	return nil
}

var running = NewIndex("/")

// requested is what a module asks the helper for while it runs, and no dependency file shows.
var requested = map[string][]string{
	"rdma_rxe":  {"crypto-crc32"},
	"ext4":      {"crypto-crc32c"},
	"xfs":       {"crypto-crc32c"},
	"btrfs":     {"crypto-crc32c", "crypto-xxhash64", "crypto-blake2b-256"},
	"vfat":      {"nls_cp437", "nls_ascii", "nls_iso8859-1", "nls_utf8"},
	"mlx4_core": {"mlx4_en", "mlx4_ib"},
	"mlx5_core": {"mlx5_ib"},
}

// probe loads a module without the helper, with the options of the kernel command line.
func probe(name string) error {
	var later []string
	for _, wanted := range requested[name] {
		if Blacklisted("/", wanted) {
			continue
		}
		if strings.HasPrefix(wanted, "crypto-") {
			insertAlgorithm(wanted)
		} else {
			later = append(later, wanted)
		}
	}
	err := insertWithDependencies(name)
	for _, module := range later {
		_ = insertWithDependencies(module) // the image need not have it
	}
	return err
}

// insertAlgorithm loads the fastest module with an alias that works on this processor. None may, if it is built in.
func insertAlgorithm(alias string) {
	for _, module := range running.fastestFirst(running.Resolve(alias)) {
		if insertWithDependencies(module) == nil {
			return
		}
	}
}

func options(name string) string {
	var found []string
	for word := range strings.FieldsSeq(sysfs.At("/proc").Text("cmdline")) {
		if module, option, ok := strings.Cut(word, "."); ok && plain(module) == plain(name) {
			found = append(found, option)
		}
	}
	return strings.Join(found, " ")
}

func plain(module string) string { return strings.ReplaceAll(module, "-", "_") }
