// Package kmod loads kernel modules.
package kmod

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"strings"
	"sync/atomic"

	"github.com/u-root/u-root/pkg/kmodule"
	"golang.org/x/sync/singleflight"
	"golang.org/x/sys/unix"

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
		if !strings.HasPrefix(wanted, "crypto-") {
			later = append(later, wanted)
		}
		for _, module := range running.Resolve(wanted) {
			_ = probeOne(module) // one for another CPU fails, and it may be built in
		}
	}
	err := probeOne(name)
	for _, module := range later {
		_ = probeOne(module) // the image need not have it
	}
	return err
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

var loading singleflight.Group // the prober takes a module that is still loading for a loaded one

// probeOne loads a module and its dependencies. u-root only finds the files and their order:
// if it loaded them, it would copy each and give options only to the last.
func probeOne(name string) error {
	_, err, _ := loading.Do(plain(name), func() (any, error) {
		var first atomic.Pointer[error]
		err := kmodule.ProbeOptions(name, "", kmodule.ProbeOpts{DryRunCB: func(file string) {
			if err := insert(file); err != nil && !errors.Is(err, unix.EEXIST) {
				first.CompareAndSwap(nil, new(fmt.Errorf("%s: %w", path.Base(file), err)))
			}
		}})
		return nil, *cmp.Or(first.Load(), &err)
	})
	return err
}

func insert(file string) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	name, extension, _ := strings.Cut(path.Base(file), ".")
	if extension != "ko" { // it is compressed
		return kmodule.FileInit(f, options(name), 0)
	}
	return unix.FinitModule(int(f.Fd()), options(name), 0)
}

func plain(module string) string { return strings.ReplaceAll(module, "-", "_") }
