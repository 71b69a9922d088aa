package ublk

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestFindingEveryDeviceTakesFewRequests(t *testing.T) {
	const count = 72
	backends, requests := make(map[devID]string), 0
	for id := range devID(count) {
		backends[id] = fmt.Sprint("disk", id)
	}
	f := finder{
		list: func() ([]devID, error) { return slices.Sorted(maps.Keys(backends)), nil },
		info: func(id devID) (devInfo, error) {
			requests++
			if backends[id] == "" {
				return devInfo{}, unix.ENODEV
			}
			return devInfo{dev: id, serverFlags: mark(backends[id]), state: stateLive}, nil
		},
	}
	want := func(backend string, id devID) {
		t.Helper()
		info, err := f.find(backend)
		check.NoError(t, err)
		check.Equal(t, info.dev, id)
	}
	for id, backend := range backends {
		want(backend, id)
	}
	check.That(t, requests <= 2*count, "it has taken %d requests", requests)

	backends[1], backends[2] = backends[2], backends[1]
	want("disk1", 2)
	delete(backends, 3)
	_, err := f.find("disk3")
	check.That(t, errors.Is(err, ErrGone), "a deleted device gives %v", err)
}

func TestADeletedDeviceThatIsOpenHidesNoNewOne(t *testing.T) {
	live := devID(1)
	f := finder{
		list: func() ([]devID, error) { return []devID{live}, nil },
		info: func(id devID) (devInfo, error) {
			info := devInfo{dev: id, serverFlags: mark("disk"), state: stateDead}
			if id == live {
				info.state = stateLive
			}
			return info, nil
		},
	}
	for _, live = range []devID{1, 2} {
		info, err := f.find("disk")
		check.NoError(t, err)
		check.Equal(t, info.dev, live)
	}
}
