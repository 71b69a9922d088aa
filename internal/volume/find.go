// Package volume finds the file system that a mount's source names among some disks, and mounts it.
// It opens the containers and activates the logical volumes that lie between, and releases them again.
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
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Disk is one path to a LUN.
type Disk struct {
	blockdev.Device
	// OtherWWID is a second name, by which a source may know the disk.
	WWID, OtherWWID string
	LUN             uint64
	// Controller tells the disk's SRP service from others.
	Controller string
	Size       int64
	BlockSize  int
	// Kernel says that it is a SCSI disk, which dm-multipath can take. Standby says that ALUA keeps I/O off this path.
	Kernel, Standby bool
	// Targets is the names under which the config file has it.
	Targets []string
	// Foreign says that the config file neither names nor allows its session.
	Foreign  bool
	ReadOnly bool
	// Down says that I/O would wait or fail, and Mounted that it or a partition is mounted.
	Down, Mounted bool
	// Lost says that it is down for good, so that nothing on it is worth waiting for.
	Lost bool
}

// Volume is a LUN, one of its partitions, or a logical volume or an open container on some of those.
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

	// bases is the LUNs and partitions beneath a logical volume or a container. Disk is then that of the first,
	// but down or read-only if any of them is.
	bases []Volume
	// content is set if the search has read it.
	content content
}

// Sole is the kind of a source that names a LUN, and means the one file system on it.
const Sole = "SOLE"

// anyLayer is the kind of a source that names every container and physical volume.
const anyLayer = "LAYER"

// Why Find fails.
var (
	ErrMissing   = errors.New("no SRP disk matches")
	ErrAmbiguous = errors.New("several disks match")
	ErrUnread    = errors.New("another disk may match")
)

// Find returns the one volume that source names. With [ErrUnread] it returns the only match so far.
// It opens and activates nothing. For a container that is open, it returns what is inside.
func Find(source config.Source, disks []Disk) (Volume, error) {
	f := collect(source, disks)
	f.enter()
	return f.only(source, disks)
}

// findings is the volumes that match a source.
type findings struct {
	found []Volume
	// unread names the volumes that cannot be read, and doubts those of them that may match later.
	unread, doubts []string
}

func collect(source config.Source, disks []Disk) (f findings) {
	link := linkOf(source, disks)
	var luns []Volume
	for _, paths := range byDisk(disks) {
		lun := whole(paths, source)
		luns = append(luns, lun)
		volumes, err := matches(source, link, lun)
		f.add(volumes, paths[0].Path, err, slices.ContainsFunc(paths, func(d Disk) bool { return !d.Lost }))
	}
	if !mayBeInLayer(source) {
		return f
	}
	for _, v := range layersOn(luns) {
		volumes, err := v.matchLayer(source)
		f.add(volumes, v.Name(), err, !v.Disk.Lost)
	}
	return f
}

// add notes what a search of one device has returned. mayReturn says that the device is worth waiting for.
func (f *findings) add(volumes []Volume, device string, err error, mayReturn bool) {
	f.found = append(f.found, volumes...)
	if err == nil {
		return
	}
	reason := fmt.Sprintf("%s cannot be read: %v", device, err)
	f.unread = append(f.unread, reason)
	if mayReturn && !errors.Is(err, errDamaged) {
		f.doubts = append(f.doubts, reason)
	}
}

// enter replaces each open container with its inside, which may have the same label.
func (f *findings) enter() {
	var found []Volume
	for _, v := range f.found {
		v, _ = v.inside()
		if !slices.ContainsFunc(found, func(other Volume) bool { return other.Device == v.Device }) {
			found = append(found, v)
		}
	}
	f.found = found
}

// doubt fails if a disk that cannot be read may match source as well as the one that does.
func (f *findings) doubt(source config.Source, match string) error {
	if len(f.doubts) == 0 {
		return nil
	}
	return fmt.Errorf("%w %v besides %s: %s", ErrUnread, source, match, strings.Join(f.doubts, "; "))
}

func (f *findings) only(source config.Source, disks []Disk) (Volume, error) {
	switch len(f.found) {
	case 0:
		return Volume{}, fmt.Errorf("%w %s", ErrMissing, strings.Join(append([]string{source.String()}, f.unread...), "; "))
	case 1:
		return f.found[0], f.doubt(source, f.found[0].Path)
	}
	err := fmt.Errorf("%w %v: %s", ErrAmbiguous, source, describe(f.found))
	if clash := Clash(f.found[0].Disk, disks); clash != nil {
		err = fmt.Errorf("%w; %w", err, clash)
	}
	return Volume{}, err
}

// describe names volumes with their WWIDs.
func describe(volumes []Volume) string {
	var names []string
	for _, v := range volumes {
		name := v.Path
		if v.bases != nil {
			name = v.Name()
		}
		names = append(names, fmt.Sprintf("%s (%s)", name, cmp.Or(v.Disk.WWID, "no WWID")))
	}
	return strings.Join(names, ", ")
}

// whole returns the device to use for a LUN. A path that is mounted or has a layer stays the one,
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
	for _, used := range []func(Disk) bool{Disk.HasLayers, func(d Disk) bool { return d.Mounted }} {
		if i := slices.IndexFunc(usable, used); i >= 0 {
			chosen = usable[i]
		}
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

// isAt reports whether a node or link in /dev leads to v.
func (v Volume) isAt(name string) bool {
	target, err := filepath.EvalSymlinks(filepath.Join(v.Root, name))
	if err != nil {
		target = name // without udev, a map has no link
	}
	return slices.Contains([]string{v.Path, filepath.Join(v.Root, v.Path), v.Name()}, target)
}

// partitionAt reports whether a node or link in /dev leads to v, or to one of its partitions.
// number is that partition's, or zero.
func (v Volume) partitionAt(name string) (number int, found bool) {
	devices := v.partitions()
	devices[0] = v
	for number, d := range devices {
		if d.isAt(name) {
			return number, true
		}
	}
	return 0, false
}

// linkOf returns the name in /dev by which source is to be looked for, or "". udev has a link for each of a disk's
// designators, and its WWID is only the best of them.
func linkOf(source config.Source, disks []Disk) string {
	if source.Kind == "DEVICE" {
		return source.Value
	}
	link := "/dev/disk/by-id/scsi-" + source.Value
	if source.Kind == "WWID" && len(disks) > 0 && sysfs.At(disks[0].Root).Has(link) {
		return link
	}
	return ""
}

// linked is [Volume.partitionAt] for a LUN and all its paths, whose names stand for its map.
func (v Volume) linked(link string) (number int, found bool) {
	if link == "" {
		return 0, false
	}
	number, found = v.partitionAt(link)
	for i := 0; i < len(v.Paths) && !found; i++ {
		number, found = Volume{Device: v.Paths[i].Device}.partitionAt(link)
	}
	return number, found
}

// matches returns those of a LUN and its partitions that source names. link is that of [linkOf].
func matches(source config.Source, link string, lun Volume) ([]Volume, error) {
	candidates := lun.partitions()
	number, linked := lun.linked(link)
	named := source.Kind != "DEVICE" && slices.ContainsFunc(lun.Paths, func(d Disk) bool { return d.NamedBy(source) })
	switch source.Kind {
	case "DEVICE":
		named = linked
	case "", "WWID":
		named = named || linked && number == 0
		number = source.Partition
	case Sole:
		if !named {
			return nil, nil
		}
		fallthrough
	default:
		return search(source, lun, candidates)
	}
	candidates[0] = lun
	if v, ok := candidates[number]; ok && named {
		return []Volume{v}, nil
	}
	return nil, nil
}

// checkReadable fails if a read of v would wait.
func (v Volume) checkReadable() error {
	for _, base := range v.Bases() {
		if base.Disk.Down {
			return errors.New("its path is down")
		}
		if base.Map != nil && !base.Map.Ready() {
			return errors.New("its dm-multipath device is not ready")
		}
	}
	if slices.ContainsFunc(devmapper.Beneath(v.Device), devmapper.Layer.Suspended) {
		return errors.New("it is suspended")
	}
	return nil
}

// search reads the disk, and returns the candidates whose UUID or label matches source.
func search(source config.Source, lun Volume, candidates map[int]Volume) (found []Volume, err error) {
	if err := lun.checkReadable(); err != nil {
		return nil, err
	}
	if len(candidates) == 0 && !strings.HasPrefix(source.Kind, "PART") { // beside partitions, a superblock is a leftover
		candidates[0] = lun
	}
	for _, number := range slices.Sorted(maps.Keys(candidates)) {
		v := candidates[number]
		c, failure := names(source, lun, v, number)
		err = cmp.Or(err, failure)
		if c.isNamedBy(source) {
			v.content = c
			found = append(found, v)
		}
	}
	return found, err
}

func (c content) isNamedBy(source config.Source) bool {
	switch source.Kind {
	case anyLayer:
		return c.layer != 0
	case Sole:
		return c.fsType != "" && c.fsType != "vfat"
	case "UUID", "PARTUUID":
		return sameID(source.Value, c.uuid)
	}
	return source.Value == c.label
}

// NamedBy reports whether a source is this path's WWID, device, or target and LUN.
func (d Disk) NamedBy(source config.Source) bool {
	switch source.Kind {
	case "WWID":
		return sameWWID(source.Value, d.WWID) || sameWWID(source.Value, d.OtherWWID)
	case "DEVICE":
		_, found := Volume{Device: d.Device}.partitionAt(source.Value)
		return found
	}
	return d.LUN == source.LUN && slices.Contains(d.Targets, source.Value)
}

// names reads the UUID and label of a file system or of a partition, as source asks.
func names(source config.Source, lun, v Volume, number int) (c content, err error) {
	if !strings.HasPrefix(source.Kind, "PART") {
		return v.probe()
	}
	f, err := lun.open()
	if err != nil {
		return c, err
	}
	defer f.Close()
	c.uuid, c.label, err = probePartition(f, max(512, int(lun.Sysfs().Number("queue/logical_block_size"))), number)
	return c, err
}

func (v Volume) open() (*os.File, error) { return os.Open(filepath.Join(v.Root, v.Path)) }

func (v Volume) probe() (content, error) {
	f, err := v.open()
	if err != nil {
		return content{}, err
	}
	defer f.Close()
	return probe(f)
}
