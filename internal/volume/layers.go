package volume

import (
	"maps"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// Bases returns the LUNs and partitions that v is, or lies on.
func (v Volume) Bases() []Volume {
	if v.bases == nil {
		return []Volume{v}
	}
	return v.bases
}

// HasLayers reports whether a logical volume or an open container lies on this path.
func (d Disk) HasLayers() bool { return len(devmapper.On(d.Device)) > 0 }

// mayBeInLayer reports whether source may name a logical volume, or what is inside a container.
func mayBeInLayer(source config.Source) bool {
	return slices.Contains([]string{"DEVICE", "UUID", "LABEL", anyLayer}, source.Kind)
}

// layerOn returns the volume of a layer that lies on some bases.
func layerOn(l devmapper.Layer, bases []Volume) Volume {
	v := Volume{Device: l.Device, Disk: bases[0].Disk, bases: bases}
	v.Disk.ReadOnly = l.Device.Sysfs().Number("ro") != 0
	for _, base := range bases {
		v.Disk.ReadOnly = v.Disk.ReadOnly || base.Disk.ReadOnly
		v.Disk.Down = v.Disk.Down || base.Disk.Down
		v.Disk.Lost = v.Disk.Lost || base.Disk.Lost
	}
	return v
}

// layersOn returns the logical volumes and open containers on some LUNs that may hold a file system.
func layersOn(luns []Volume) (volumes []Volume) {
	var layers []devmapper.Layer
	bases := make(map[devmapper.Layer][]Volume)
	for _, lun := range luns {
		parts := lun.partitions()
		parts[0] = lun
		for _, number := range slices.Sorted(maps.Keys(parts)) {
			for _, l := range devmapper.Above(parts[number].Device) {
				if bases[l] == nil {
					layers = append(layers, l)
				}
				bases[l] = append(bases[l], parts[number])
			}
		}
	}
	for _, l := range layers {
		if l.Started() && !l.IsPart() && !l.IsPool() && !l.Lacks(devmapper.Gone) {
			volumes = append(volumes, layerOn(l, bases[l]))
		}
	}
	return volumes
}

// matchLayer returns v, which is a layer, if source names it. A snapshot has the UUID and the label of its origin,
// and so answers only to its own name.
func (v Volume) matchLayer(source config.Source) ([]Volume, error) {
	l, _ := devmapper.At(v.Device)
	switch {
	case source.Kind != "DEVICE" && !l.IsSnapshot():
		return search(source, v, map[int]Volume{0: v})
	case source.Kind != "DEVICE":
		return nil, nil
	}
	if n := nameIn(source); n.mapper == l.Name && (l.IsLogical() || !n.surelyLogical) || v.isAt(source.Value) {
		return []Volume{v}, nil
	}
	return nil, nil
}

// inside returns what is in v, if that is an open container. Otherwise it returns v.
func (v Volume) inside() (_ Volume, open bool) {
	for _, l := range devmapper.Holding(v.Device) {
		if l.IsContainer() && l.Started() {
			v, _ = layerOn(l, v.Bases()).inside() // with authenticated encryption, a container is two devices
			return v, true
		}
	}
	return v, false
}

// layerName is what a path in /dev says of a layer, with or without udev.
type layerName struct {
	// mapper is its name in /dev/mapper. group and volume are set if that could be a logical volume's.
	mapper, group, volume string
	// surelyLogical says that it is not the name of a map or a container.
	surelyLogical bool
}

var (
	mapperPath  = lazyregexp.New(`^/dev/(?:mapper/|disk/by-id/dm-name-)([^/]+)$`)
	logicalPath = lazyregexp.New(`^/dev/([\w+.-]+)/([\w+.-]+)$`)
)

func nameIn(source config.Source) (n layerName) {
	if source.Kind != "DEVICE" {
		return n
	}
	if m := mapperPath.FindStringSubmatch(source.Value); m != nil {
		n.mapper = m[1]
		n.group, n.volume, _ = devmapper.SplitName(n.mapper)
	} else if m := logicalPath.FindStringSubmatch(source.Value); m != nil {
		n = layerName{mapper: devmapper.JoinName(m[1], m[2]), group: m[1], volume: m[2], surelyLogical: true}
	}
	return n
}
