package multipath

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// tableRoom is our choice: enough for the text of a map with thousands of paths.
const tableRoom = 64 << 10

// mapText is the table or the status of a map, which has one target.
type mapText struct {
	spec     unix.DmTargetSpec
	text     string
	readOnly bool
}

// read returns the map's status, or with DM_STATUS_TABLE_FLAG its table.
func (m Map) read(flags uint32) (t mapText, err error) {
	head, data, err := m.transfer(unix.DM_TABLE_STATUS, unix.DmIoctl{Flags: flags}, make([]byte, tableRoom))
	if err == nil && (head.Target_count != 1 || head.Flags&unix.DM_BUFFER_FULL_FLAG != 0) {
		err = errors.New("it is not one multipath target")
	}
	if err == nil {
		_, err = binary.Decode(data, binary.NativeEndian, &t.spec)
	}
	if err != nil {
		return t, fmt.Errorf("read the state of %s: %w", m.Path, err)
	}
	t.text = unix.ByteSliceToString(data[unix.SizeofDmTargetSpec:])
	t.readOnly = head.Flags&unix.DM_READONLY_FLAG != 0
	return t, nil
}

// dropPath reloads the map without the path that has a device number. I/O waits meanwhile, and none fails.
func (m Map) dropPath(number string) error {
	t, err := m.read(unix.DM_STATUS_TABLE_FLAG)
	if err != nil {
		return err
	}
	text, err := withoutPath(t.text, number)
	if err != nil {
		return err
	}
	load := unix.DmIoctl{Target_count: 1}
	if t.readOnly {
		load.Flags = unix.DM_READONLY_FLAG
	}
	t.spec.Next = 0
	data, err := binary.Append(nil, binary.NativeEndian, t.spec)
	if err != nil {
		return err
	}
	if _, _, err := m.transfer(unix.DM_TABLE_LOAD, load, append(data, text+"\x00"...)); err != nil {
		return fmt.Errorf("load the new table: %w", err)
	}
	resume := unix.DmIoctl{Flags: unix.DM_SKIP_LOCKFS_FLAG | unix.DM_NOFLUSH_FLAG}
	if _, _, err := m.transfer(unix.DM_DEV_SUSPEND, resume, nil); err != nil {
		return fmt.Errorf("switch to the new table: %w", err)
	}
	return nil
}

// transfer makes a device-mapper ioctl that has data after its header.
func (m Map) transfer(request uintptr, head unix.DmIoctl, data []byte) (unix.DmIoctl, []byte, error) {
	head.Version = [3]uint32{unix.DM_VERSION_MAJOR}
	head.Data_start = unix.SizeofDmIoctl
	head.Data_size = uint32(unix.SizeofDmIoctl + len(data))
	copy(head.Uuid[:len(head.Uuid)-1], m.Sysfs().Text("dm/uuid"))
	message, err := binary.Append(nil, binary.NativeEndian, head)
	if err != nil {
		return head, nil, err
	}
	message = append(message, data...)
	control, err := os.OpenFile(filepath.Join(m.Root, "/dev/mapper/control"), os.O_RDWR, 0)
	if err != nil {
		return head, nil, err
	}
	defer control.Close()
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, control.Fd(), request, uintptr(unsafe.Pointer(&message[0])))
	if errno != 0 {
		return head, nil, errno
	}
	err = binary.Read(bytes.NewReader(message), binary.NativeEndian, &head)
	return head, message[min(int(head.Data_start), len(message)):], err
}

// tableReader takes the words of a table from the front.
type tableReader struct {
	words []string
	bad   bool
}

func (r *tableReader) take(n int) []string {
	if n > len(r.words) {
		r.bad = true
		n = len(r.words)
	}
	taken := r.words[:n]
	r.words = r.words[n:]
	return taken
}

func (r *tableReader) count() int {
	n, err := strconv.ParseUint(strings.Join(r.take(1), ""), 10, 16)
	r.bad = r.bad || err != nil
	return int(n)
}

// list takes a count and that many words, and returns all of them.
func (r *tableReader) list() []string {
	n := r.count()
	return append([]string{strconv.Itoa(n)}, r.take(n)...)
}

// withoutPath returns a multipath table without one path, and without its group if that has no other. A table is
//
//	N feature... N handler... groups first {selector N argument... paths N {device argument...}...}...
func withoutPath(table, number string) (string, error) {
	r := &tableReader{words: strings.Fields(table)}
	features := r.list()
	handler := r.list()
	groupCount := r.count()
	next := r.count()
	var groups []string
	first := 1
	for group := 1; group <= groupCount && !r.bad; group++ {
		selector := r.take(1)
		selectorArguments := r.list()
		pathCount := r.count()
		pathArguments := r.count()
		var paths []string
		for i := 0; i < pathCount && !r.bad; i++ {
			path := r.take(1 + pathArguments)
			if !r.bad && path[0] != number {
				paths = append(paths, strings.Join(path, " "))
			}
		}
		if len(paths) == 0 {
			continue
		}
		counts := []string{strconv.Itoa(len(paths)), strconv.Itoa(pathArguments)}
		groups = append(groups, strings.Join(slices.Concat(selector, selectorArguments, counts, paths), " "))
		if group == next {
			first = len(groups)
		}
	}
	if r.bad || len(r.words) > 0 {
		return "", fmt.Errorf("%.200q is not a multipath table", table)
	}
	counts := []string{strconv.Itoa(len(groups)), strconv.Itoa(min(first, len(groups)))}
	return strings.Join(slices.Concat(features, handler, counts, groups), " "), nil
}
