package kmod

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"

	"github.com/klauspost/compress/zstd"
	"github.com/therootcompany/xz"
	"golang.org/x/sync/singleflight"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// missing returns the files that must be inserted for a module, in that order.
func (x *Index) missing(module string) (files []string, err error) {
	needed := x.Files(module)
	if len(needed) == 0 && !x.isBuiltIn(module) {
		return nil, fmt.Errorf("it is not in %s/modules.dep", x.directory())
	}
	for _, file := range slices.Backward(needed) {
		if sysfs.At(x.root, "sys/module", Name(file)).Text("initstate") != "live" {
			files = append(files, path.Join(x.directory(), file))
		}
	}
	return files, nil
}

// inserting keeps the kernel from reading a file twice, when two modules that need it are loaded at once.
var inserting singleflight.Group

// insertWithDependencies loads a module and those that it needs.
func insertWithDependencies(module string) error {
	files, err := running.missing(module)
	if err != nil {
		return err
	}
	for _, file := range files {
		_, err, _ := inserting.Do(file, func() (any, error) { return nil, insert(file) })
		if err != nil {
			return fmt.Errorf("%s: %w", path.Base(file), err)
		}
	}
	return nil
}

// insert loads one file, unless the kernel has its module.
func insert(file string) error {
	if sysfs.At("/sys/module", Name(file)).Text("initstate") == "live" {
		return nil
	}
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	if path.Ext(file) == ".ko" {
		err = unix.FinitModule(int(f.Fd()), options(Name(file)), 0)
	} else {
		err = insertCompressed(f)
	}
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

func insertCompressed(f *os.File) error {
	image, err := decompress(f, path.Ext(f.Name()))
	if err != nil {
		return err
	}
	return unix.InitModule(image, options(Name(f.Name())))
}

// decompress uses the libraries that kexec needs anyway, as the boot image has no room for others.
func decompress(packed io.Reader, extension string) ([]byte, error) {
	switch extension {
	case ".xz":
		r, err := xz.NewReader(packed, 0)
		if err != nil {
			return nil, err
		}
		return io.ReadAll(r)
	case ".gz":
		r, err := gzip.NewReader(packed)
		if err != nil {
			return nil, err
		}
		return io.ReadAll(r)
	case ".zst":
		r, err := zstd.NewReader(packed)
		if err != nil {
			return nil, err
		}
		defer r.Close()
		return io.ReadAll(r)
	}
	return nil, fmt.Errorf("the compression %q is unknown", extension)
}
