package stats

import "github.com/srpinit/srpinit/internal/health"

// DiskKey names a disk in every report, whatever its devices are.
type DiskKey struct {
	Target, WWID string
	LUN          uint64
	// twin tells apart those of one report that agree in all else.
	twin int
}

// PathKey names one of a target's paths, or of a disk's, whatever its session is.
type PathKey struct {
	LocalPort, TargetPort string
	twin                  int
}

// DiskKeys returns a different key for each disk.
func DiskKeys(disks []health.Disk) []DiskKey {
	keys, seen := make([]DiskKey, len(disks)), make(map[DiskKey]int)
	for i, d := range disks {
		key := DiskKey{Target: d.Target, WWID: d.WWID, LUN: d.LUN}
		keys[i] = key
		keys[i].twin = seen[key]
		seen[key]++
	}
	return keys
}

// PathKeys returns a different key for each path.
func PathKeys(paths []health.Path) []PathKey {
	keys, seen := make([]PathKey, len(paths)), make(map[PathKey]int)
	for i, p := range paths {
		key := PathKey{LocalPort: p.LocalPort, TargetPort: p.TargetPort}
		keys[i] = key
		keys[i].twin = seen[key]
		seen[key]++
	}
	return keys
}
