package ublk

import (
	"cmp"
	"errors"
	"hash/fnv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// mark returns the hash of a backend's name, which the kernel stores with a device.
func mark(backend string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(backend))
	return h.Sum64()
}

// finder finds devices by their marks. The kernel tells a device's mark only on request, so a finder remembers
// the answers of its last search. Finding each of n devices then takes 2n requests, and not n²/2.
type finder struct {
	list func() ([]devID, error)
	info func(devID) (devInfo, error)

	mu sync.Mutex
	// lastSeen is only a hint, as a number may have gone to another device since.
	lastSeen map[uint64]devID
}

var devices = finder{list: listDevices, info: devID.info}

func listDevices() (ids []devID, err error) {
	class := sysfs.At("/sys/class/ublk-char")
	for _, name := range class.List("", "ublkc*") {
		ids = append(ids, parseID(name, "ublkc"))
	}
	return ids, class.Err
}

// find returns the device that has a backend, or ErrGone.
func (f *finder) find(backend string) (devInfo, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	wanted := mark(backend)
	if id, seen := f.lastSeen[wanted]; seen {
		// A deleted device answers for as long as it is open, and a new one may have the same mark.
		if info, err := f.info(id); err == nil && info.serverFlags == wanted && info.state != stateDead {
			return info, nil
		}
	}
	ids, failure := f.list()
	f.lastSeen = make(map[uint64]devID)
	var found *devInfo
	for _, id := range ids {
		info, err := f.info(id)
		switch {
		case errors.Is(err, unix.ENODEV): // it has just been deleted
		case err != nil:
			failure = cmp.Or(failure, err)
		case info.serverFlags == wanted:
			found = cmp.Or(found, &info)
		default:
			f.lastSeen[info.serverFlags] = id
		}
	}
	if found == nil {
		return devInfo{}, cmp.Or(failure, ErrGone)
	}
	f.lastSeen[wanted] = found.dev
	return *found, nil
}

// Find returns the path of the device that has a backend, or "".
func Find(backend string) string {
	info, err := devices.find(backend)
	if err != nil || info.state == stateDead {
		return ""
	}
	return info.dev.path()
}
