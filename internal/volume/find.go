// Package volume finds the file system that a mount's source names among some disks, and mounts it.
//
// A process must not use it on a device that it serves: killed in such a call, it could never exit.
package volume

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
)

// Disk is one path to a LUN.
type Disk struct {
	blockdev.Device
	WWID string
	LUN  uint64
	// Controller tells the disk's SRP service from others.
	Controller string
	Size       int64
	BlockSize  int
	// Kernel says that it is a SCSI disk, which dm-multipath can take. Standby says that ALUA keeps I/O off this path.
	Kernel, Standby bool
	// Targets is the names under which the config file has it.
	Targets  []string
	ReadOnly bool
	// Down says that I/O would wait or fail, and Mounted that it or a partition is mounted.
	Down, Mounted bool
	// Lost says that it is down for good, so that nothing on it is worth waiting for.
	Lost bool
}

// Volume is a LUN, or one of its partitions.
type Volume struct {
	blockdev.Device
	// Disk is the path that was chosen. Under dm-multipath it is any of them.
	Disk Disk
	// Paths is all the paths to its LUN.
	Paths []Disk
	// Map is the dm-multipath device that it is or lies on, or nil.
	Map *multipath.Map
	// Unjoined says that the LUN has several paths, and no dm-multipath device.
	Unjoined bool
	// Partition is its number, or zero for the whole LUN.
	Partition int
}

// Sole is the kind of a source that names a LUN, and means the one file system on it.
const Sole = "SOLE"

// Why Find fails.
var (
	ErrMissing   = errors.New("no SRP disk matches")
	ErrAmbiguous = errors.New("several disks match")
	ErrUnread    = errors.New("another disk may match")
)

// Find returns the one volume that source names. With [ErrUnread] it returns the only match so far.
func Find(source config.Source, disks []Disk) (Volume, error) {
	var found []Volume
	var unread, doubts []string
	for _, paths := range byDisk(disks) {
		volumes, err := matches(source, paths)
		found = append(found, volumes...)
		if err != nil {
			unread = append(unread, fmt.Sprintf("%s cannot be read: %v", paths[0].Path, err))
			if !errors.Is(err, errDamaged) && slices.ContainsFunc(paths, func(d Disk) bool { return !d.Lost }) {
				doubts = append(doubts, unread[len(unread)-1])
			}
		}
	}
	switch len(found) {
	case 0:
		return Volume{}, fmt.Errorf("%w %s", ErrMissing, strings.Join(append([]string{source.String()}, unread...), "; "))
	case 1:
		if len(doubts) > 0 {
			return found[0], fmt.Errorf("%w %v besides %s: %s", ErrUnread, source, found[0].Path, strings.Join(doubts, "; "))
		}
		return found[0], nil
	}
	var names []string
	for _, v := range found {
		names = append(names, fmt.Sprintf("%s (%s)", v.Path, cmp.Or(v.Disk.WWID, "no WWID")))
	}
	err := fmt.Errorf("%w %v: %s", ErrAmbiguous, source, strings.Join(names, ", "))
	if clash := Clash(found[0].Disk, disks); clash != nil {
		err = fmt.Errorf("%w; %w", err, clash)
	}
	return Volume{}, err
}

// whole returns the device to use for a LUN. A path that is mounted stays the one,
// because mounting a file system through two devices corrupts it.
func whole(paths []Disk, source config.Source) Volume {
	usable := paths
	named := slices.IndexFunc(paths, func(d Disk) bool { return d.NamedBy(source) })
	if named >= 0 && source.Kind != "WWID" {
		// Another LUN or target may have a clone.
		usable = slices.DeleteFunc(slices.Clone(paths), func(d Disk) bool {
			return !d.NamedBy(source) && !d.sameLUN(paths[named])
		})
	}
	chosen := usable[0]
	for _, better := range []func(Disk) bool{
		func(d Disk) bool { return !d.Down },
		func(d Disk) bool { return !d.Down && !d.Standby },
	} {
		if i := slices.IndexFunc(usable, better); i >= 0 {
			chosen = usable[i]
		}
	}
	for _, d := range usable {
		if m, mapped := multipath.MapOn(d.Device); mapped {
			return Volume{Device: m.Device, Disk: chosen, Paths: paths, Map: &m}
		}
	}
	if i := slices.IndexFunc(usable, func(d Disk) bool { return d.Mounted }); i >= 0 {
		chosen = usable[i]
	}
	return Volume{Device: chosen.Device, Disk: chosen, Paths: paths, Unjoined: len(paths) > 1}
}

// partitions returns the partitions that the kernel or kpartx has made, by their numbers.
func (v Volume) partitions() map[int]Volume {
	found, dir := make(map[int]Volume), v.Sysfs()
	for _, name := range dir.List("", filepath.Base(v.Path)+"*") {
		part := v
		part.Path = "/dev/" + name
		part.Partition = int(dir.Number(name + "/partition"))
		found[part.Partition] = part
	}
	for _, d := range v.Mappers("part") {
		var number int
		if _, err := fmt.Sscanf(d.Sysfs().Text("dm/uuid"), "part%d-", &number); err == nil {
			found[number] = Volume{Device: d, Disk: v.Disk, Paths: v.Paths, Map: v.Map, Partition: number}
		}
	}
	return found
}

// partitionAt reports whether a node or link in /dev leads to v, or to one of its partitions.
// number is that partition's, or zero.
func (v Volume) partitionAt(name string) (number int, found bool) {
	target, err := filepath.EvalSymlinks(filepath.Join(v.Root, name))
	if err != nil {
		target = name // without udev, a map has no link
	}
	devices := v.partitions()
	devices[0] = v
	for number, d := range devices {
		if slices.Contains([]string{d.Path, filepath.Join(v.Root, d.Path), d.Name()}, target) {
			return number, true
		}
	}
	return 0, false
}

func matches(source config.Source, paths []Disk) (found []Volume, err error) {
	lun := whole(paths, source)
	candidates := lun.partitions()
	named := slices.ContainsFunc(paths, func(d Disk) bool { return d.NamedBy(source) })
	if source.Kind == "WWID" && !named { // udev has a link for each of a disk's designators, and WWID is only the best
		named = slices.ContainsFunc(append([]Disk{{Device: lun.Device}}, paths...), func(d Disk) bool {
			number, found := Volume{Device: d.Device}.partitionAt("/dev/disk/by-id/scsi-" + source.Value)
			return found && number == 0
		})
	}
	if source.Kind == "" || source.Kind == "WWID" {
		candidates[0] = lun
		if v, ok := candidates[source.Partition]; ok && named {
			found = append(found, v)
		}
		return found, nil
	}
	if source.Kind == "DEVICE" {
		candidates[0] = lun
		number, onDisk := lun.partitionAt(source.Value)
		for i := 0; i < len(paths) && !onDisk; i++ { // a path's name stands for the map
			number, onDisk = Volume{Device: paths[i].Device}.partitionAt(source.Value)
		}
		if v, ok := candidates[number]; ok && onDisk {
			found = append(found, v)
		}
		return found, nil
	}
	if source.Kind == Sole && !named {
		return nil, nil
	}
	return search(source, lun, candidates)
}

// search reads the disk, and returns the candidates whose UUID or label matches source.
func search(source config.Source, lun Volume, candidates map[int]Volume) (found []Volume, err error) {
	if lun.Disk.Down {
		return nil, errors.New("its path is down")
	}
	if lun.Map != nil && !lun.Map.Ready() {
		return nil, errors.New("its dm-multipath device is not ready")
	}
	if len(candidates) == 0 && !strings.HasPrefix(source.Kind, "PART") { // beside partitions, a superblock is a leftover
		candidates[0] = lun
	}
	for _, number := range slices.Sorted(maps.Keys(candidates)) {
		uuid, label, failure := names(source, lun, candidates[number], number)
		err = cmp.Or(err, failure)
		if source.Kind == Sole && len(uuid) == 32 || // not FAT
			strings.HasSuffix(source.Kind, "UUID") && sameID(source.Value, uuid) ||
			strings.HasSuffix(source.Kind, "LABEL") && source.Value == label {
			found = append(found, candidates[number])
		}
	}
	return found, err
}

// NamedBy reports whether a source is this path's WWID, device, or target and LUN.
func (d Disk) NamedBy(source config.Source) bool {
	switch source.Kind {
	case "WWID":
		return sameWWID(source.Value, d.WWID)
	case "DEVICE":
		_, found := Volume{Device: d.Device}.partitionAt(source.Value)
		return found
	}
	return d.LUN == source.LUN && slices.Contains(d.Targets, source.Value)
}

// names reads the UUID and label of a file system or of a partition, as source asks.
func names(source config.Source, lun, v Volume, number int) (uuid, label string, err error) {
	if !strings.HasPrefix(source.Kind, "PART") {
		fs, err := v.fileSystem()
		return fs.uuid, fs.label, err
	}
	f, err := lun.open()
	if err != nil {
		return "", "", err
	}
	defer f.Close()
	return probePartition(f, max(512, int(lun.Sysfs().Number("queue/logical_block_size"))), number)
}

func (v Volume) open() (*os.File, error) { return os.Open(filepath.Join(v.Root, v.Path)) }

func (v Volume) fileSystem() (fileSystem, error) {
	f, err := v.open()
	if err != nil {
		return fileSystem{}, err
	}
	defer f.Close()
	return probe(f)
}
