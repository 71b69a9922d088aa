package boot

import (
	"cmp"
	"context"
	"io/fs"
	"net/url"
	"os"
	"slices"

	osimage "github.com/u-root/u-root/pkg/boot"
	"github.com/u-root/u-root/pkg/boot/bls"
	"github.com/u-root/u-root/pkg/boot/esxi"
	"github.com/u-root/u-root/pkg/boot/grub"
	"github.com/u-root/u-root/pkg/boot/syslinux"
	"github.com/u-root/u-root/pkg/curl"
	"github.com/u-root/u-root/pkg/mount"
	"github.com/u-root/u-root/pkg/mount/block"
	"github.com/u-root/u-root/pkg/ulog"
)

// Where the boot loaders keep their configurations. The first that exists counts.
var (
	grubFiles     = []string{"boot/grub/grub.cfg", "grub/grub.cfg", "grub2/grub.cfg", "boot/grub2/grub.cfg"}
	syslinuxDirs  = []string{"boot/isolinux/", "isolinux/", "boot/syslinux/", "extlinux/", "syslinux/", ""}
	syslinuxFiles = []string{"isolinux.cfg", "extlinux.conf", "syslinux.cfg"}
)

// kernelSearch finds the kernels that the boot configurations on some devices offer.
//
// It gives u-root's parsers only local files. Their own search also takes URLs, and so links HTTP and TLS into the
// boot image.
type kernelSearch struct {
	devices block.BlockDevices
	mounts  *mount.Pool
	log     ulog.Logger
}

func onlyFiles() curl.Schemes { return curl.Schemes{"file": new(curl.LocalFileClient)} }

// all returns the best kernel first. It leaves the file systems mounted.
func (s kernelSearch) all(ctx context.Context) (kernels []osimage.OSImage) {
	for _, device := range s.devices {
		if found := s.esxi(device); len(found) > 0 {
			kernels = append(kernels, found...)
		} else if mounted, err := s.mounts.Mount(device, mount.ReadOnly); err == nil {
			kernels = append(kernels, s.in(ctx, mounted.Path)...)
		}
	}
	slices.SortStableFunc(kernels, func(a, b osimage.OSImage) int { return cmp.Compare(b.Rank(), a.Rank()) })
	return kernels
}

// esxi returns the kernels of an installed ESXi, or of its installer. Errors only say that there is none.
func (s kernelSearch) esxi(device *block.BlockDev) (kernels []osimage.OSImage) {
	installed, mounts, _ := esxi.LoadDisk(device.DevicePath())
	s.mounts.Add(mounts...)
	for _, kernel := range installed {
		kernels = append(kernels, kernel)
	}
	installer, mounted, _ := esxi.LoadCDROM(device.DevicePath())
	if mounted != nil {
		s.mounts.Add(mounted)
	}
	if installer != nil {
		kernels = append(kernels, installer)
	}
	return kernels
}

// in returns the kernels of the file system at an absolute path.
func (s kernelSearch) in(ctx context.Context, dir string) (kernels []osimage.OSImage) {
	add := func(found []osimage.OSImage, err error) {
		kernels = append(kernels, found...)
		if err != nil {
			s.log.Printf("skipping a boot configuration in %s: %v", dir, err)
		}
	}
	root := &url.URL{Scheme: "file", Path: dir}
	add(bls.ScanBLSEntries(s.log, dir, nil, ""))
	add(s.grub(ctx, root))
	add(s.syslinux(ctx, root))
	return kernels
}

func (s kernelSearch) grub(ctx context.Context, root *url.URL) ([]osimage.OSImage, error) {
	ofVendors, _ := fs.Glob(os.DirFS(root.Path), "EFI/*/grub.cfg") // the pattern is valid
	for _, file := range slices.Concat(ofVendors, grubFiles) {
		kernels, err := grub.ParseConfigFile(ctx, onlyFiles(), file, root, s.devices, s.mounts)
		if !curl.IsURLError(err) {
			return kernels, err
		}
	}
	return nil, nil
}

func (kernelSearch) syslinux(ctx context.Context, root *url.URL) ([]osimage.OSImage, error) {
	for _, dir := range syslinuxDirs {
		for _, file := range syslinuxFiles {
			kernels, err := syslinux.ParseConfigFile(ctx, onlyFiles(), file, root, dir)
			if !curl.IsURLError(err) {
				return kernels, err
			}
		}
	}
	return nil, nil
}
