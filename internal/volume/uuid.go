package volume

import "fmt"

// UUID returns that of v's file system, as blkid prints it. FAT has none.
func (v Volume) UUID() (string, error) {
	const digits = 32
	fs, err := v.probe()
	if err != nil {
		return "", fmt.Errorf("read %s: %w", v.Path, err)
	}
	id := fs.uuid
	if len(id) != digits {
		return "", fmt.Errorf("%s has no file system with a UUID", v.Path)
	}
	return fmt.Sprintf("%s-%s-%s-%s-%s", id[:8], id[8:12], id[12:16], id[16:20], id[20:]), nil
}
