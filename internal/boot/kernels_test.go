package boot

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	osimage "github.com/u-root/u-root/pkg/boot"
	"github.com/u-root/u-root/pkg/boot/bls"
	"github.com/u-root/u-root/pkg/boot/grub"
	"github.com/u-root/u-root/pkg/boot/syslinux"
	"github.com/u-root/u-root/pkg/mount"
	"github.com/u-root/u-root/pkg/ulog"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// describeKernels returns the label, the command line and the contents of each kernel.
func describeKernels(t *testing.T, kernels []osimage.OSImage) (described []string) {
	t.Helper()
	for _, kernel := range kernels {
		linux, ok := kernel.(*osimage.LinuxImage)
		check.That(t, ok, "got %v", kernel)
		contents, err := io.ReadAll(io.NewSectionReader(linux.Kernel, 0, 100))
		check.NoError(t, err)
		described = append(described, fmt.Sprintf("%s|%s|%s", linux.Label(), linux.Cmdline, contents))
	}
	return described
}

// The files go one by one, so that each is the first at some time.
func TestKernelsAreThoseThatURootFinds(t *testing.T) {
	const (
		forGRUB     = "menuentry %q {\nlinux /vmlinuz quiet\n}\n"
		forSyslinux = "default %[1]s\nlabel %[1]s\nkernel /vmlinuz\nappend quiet\n"
	)
	dir := t.TempDir()
	var files []string
	write := func(name, format string) {
		file := filepath.Join(dir, name)
		check.NoError(t, os.MkdirAll(filepath.Dir(file), 0o700))
		check.NoError(t, os.WriteFile(file, fmt.Appendf(nil, format, name), 0o600))
		files = append(files, file)
	}
	write("loader/entries/a.conf", "title %s\nlinux /vmlinuz\noptions quiet\n")
	for _, place := range []string{"EFI/debian", "boot/grub", "grub", "grub2", "boot/grub2"} {
		write(place+"/grub.cfg", forGRUB)
	}
	for _, place := range []string{"boot/isolinux", "isolinux", "boot/syslinux", "extlinux", "syslinux", "."} {
		for _, name := range []string{"isolinux.cfg", "extlinux.conf", "syslinux.cfg"} {
			write(place+"/"+name, forSyslinux)
		}
	}
	check.NoError(t, os.WriteFile(filepath.Join(dir, "vmlinuz"), []byte("a kernel"), 0o600))

	search := kernelSearch{mounts: new(mount.Pool), log: ulog.Null}
	for _, file := range files {
		ofBLS, _ := bls.ScanBLSEntries(ulog.Null, dir, nil, "")
		ofGRUB, _ := grub.ParseLocalConfig(t.Context(), dir, nil, search.mounts)
		ofSyslinux, err := syslinux.ParseLocalConfig(t.Context(), dir)
		check.That(t, len(ofSyslinux) > 0, "u-root finds no kernel: %v", err)
		want := describeKernels(t, slices.Concat(ofBLS, ofGRUB, ofSyslinux))
		check.That(t, file != files[0] || len(want) == 3, "u-root finds %q", want)
		check.DeepEqual(t, describeKernels(t, search.in(t.Context(), dir)), want)
		check.NoError(t, os.Remove(file))
	}
	check.Equal(t, len(search.in(t.Context(), dir)), 0)
}
