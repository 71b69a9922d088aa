package boot

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// maxLinks is how many symbolic links Linux follows in one path.
const maxLinks = 40

// statInRoot is [os.Stat] for a process whose root directory is root.
// It does without openat2, which kernels before 5.6 lack. [os.Root] would refuse an absolute link.
func statInRoot(root, path string) (fs.FileInfo, error) {
	reached, rest := "/", strings.Split(path, "/")
	for links := 0; len(rest) > 0; {
		next := filepath.Join(reached, rest[0]) // which takes /.. for /
		rest = rest[1:]
		to, err := os.Readlink(root + next)
		if err != nil { // it is no link, or it is missing
			if _, err := os.Lstat(root + next); err != nil {
				return nil, err
			}
			reached = next
			continue
		}
		links++
		if links > maxLinks {
			return nil, &fs.PathError{Op: "stat", Path: path, Err: unix.ELOOP}
		}
		if filepath.IsAbs(to) {
			reached = "/"
		}
		rest = append(strings.Split(to, "/"), rest...)
	}
	return os.Lstat(root + reached)
}
