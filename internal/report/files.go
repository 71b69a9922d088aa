package report

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

var errNone = absentError{errors.New("there are none")}

// File returns a part that is a copy of one file.
func File(name, source string) Part {
	return Part{name, source, func(_ context.Context, out *files) error {
		content, err := readTail(source)
		if err == nil {
			out.add(name, content)
		}
		return err
	}}
}

// readTail returns the end of a regular file. It does not open a pipe or a device, which that might disturb.
func readTail(source string) ([]byte, error) {
	info, err := os.Stat(source)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, absentError{fs.ErrNotExist}
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, absentError{errors.New("it is not a regular file")}
	}
	f, err := os.OpenFile(source, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	const most = maxSize + 1 // so that the cut is noticed
	if info.Size() > most {
		if _, err := f.Seek(-most, io.SeekEnd); err != nil {
			return nil, err
		}
	}
	return io.ReadAll(io.LimitReader(f, most))
}

// tree returns a part with copies of the files below dir that match the patterns.
func tree(name, dir string, patterns ...string) Part {
	return Part{name + "/", dir, func(ctx context.Context, out *files) error {
		found, unlisted := glob(dir, patterns)
		failures := []error{unlisted}
		copied := 0
		for _, relative := range slices.DeleteFunc(found, isLock) {
			content, err := readTail(filepath.Join(dir, relative))
			_, absent := errors.AsType[absentError](err)
			switch {
			case ctx.Err() != nil:
				return ctx.Err()
			case absent: // a socket, a directory, or a record that has just gone
			case err != nil:
				failures = append(failures, err)
			case !out.add(path.Join(name, relative), content):
				return errors.Join(failures...)
			default:
				copied++
			}
		}
		err := errors.Join(failures[:min(len(failures), 4)]...)
		if err == nil && copied == 0 {
			return errNone
		}
		return err
	}}
}

// isLock reports whether a file is there only to be locked.
func isLock(name string) bool { return strings.HasSuffix(name, ".lock") }

// glob returns the paths below dir that match, relative to it. Unlike [filepath.Glob], it says what it may not list.
func glob(dir string, patterns []string) (found []string, err error) {
	root := sysfs.At(dir)
	for _, pattern := range patterns {
		matches := []string{""}
		for element := range strings.SplitSeq(pattern, "/") {
			var next []string
			for _, parent := range matches {
				for _, name := range root.List(parent, element) {
					next = append(next, path.Join(parent, name))
				}
			}
			matches = next
		}
		found = append(found, matches...)
	}
	return found, root.Err
}

// group is some attributes of each directory that matches a pattern.
type group struct {
	dirs string
	// attributes is patterns, with blanks between them.
	attributes string
}

// attributes returns a part that lists attributes below root, under the name of each directory.
func attributes(name, about, root string, groups ...group) Part {
	return Part{name, about, func(ctx context.Context, out *files) error {
		var text tail
		for _, g := range groups {
			dirs, err := glob(root, []string{g.dirs})
			if errors.Is(err, fs.ErrPermission) {
				return err
			}
			for _, dir := range dirs {
				if ctx.Err() == nil {
					listAttributes(&text, root, dir, g.attributes)
				}
			}
		}
		if len(text.kept) == 0 {
			return errNone
		}
		out.add(name, text.kept)
		return ctx.Err()
	}}
}

func listAttributes(w io.Writer, root, dir, patterns string) {
	const emptyGID = "0000:0000:0000:0000:0000:0000:0000:0000"
	names, _ := glob(filepath.Join(root, dir), strings.Fields(patterns)) // not every entry of a class is a directory
	var lines bytes.Buffer
	for _, name := range names {
		attribute := sysfs.At(root, dir)
		value := attribute.Text(name)
		isUnused := value == emptyGID || strings.HasPrefix(name, "pkeys/") && value == "0x0000"
		switch {
		case errors.Is(attribute.Err, syscall.EISDIR): // a link to another device, whose name is all that counts
			fmt.Fprintf(&lines, "  %s\n", name)
		case errors.Is(attribute.Err, syscall.EINVAL), isUnused: // as a port without a link has no speed
		case attribute.Err != nil:
			fmt.Fprintf(&lines, "  %s: (%v)\n", name, attribute.Err)
		default:
			fmt.Fprintf(&lines, "  %s: %s\n", name, strings.Join(strings.Fields(value), " "))
		}
	}
	if lines.Len() > 0 {
		fmt.Fprintf(w, "/%s\n%s", dir, &lines)
	}
}

// generated returns a part whose one file is what write writes.
func generated(name, about string, write func(ctx context.Context, w io.Writer) error) Part {
	return Part{name, about, func(ctx context.Context, out *files) error {
		var text tail
		err := write(ctx, &text)
		if len(text.kept) > 0 || err == nil {
			out.add(name, text.kept)
		}
		return err
	}}
}
