package join_test

import (
	"errors"
	"testing"

	"github.com/srpinit/srpinit/internal/backend/user/join"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// service has a disk of 1 MiB for each WWID, at the LUN of its index. "-" leaves a LUN out.
func service(controller mad.GUID, wwids ...string) join.Service {
	s := join.Service{Controller: controller}
	for lun, wwid := range wwids {
		if wwid != "-" {
			s.Disks = append(s.Disks, session.Info{Number: uint64(lun), WWID: wwid, Size: 1 << 20, BlockSize: 512})
		}
	}
	return s
}

func TestOneControllerIsJoinedAtEqualNumbers(t *testing.T) {
	for _, c := range []struct {
		first, second join.Service
		want          []join.Pair
	}{
		{service(1, "a", "b"), service(1, "a", "b"), []join.Pair{{0, 0}, {1, 1}}},
		{service(1, "a", "b"), service(1, "-", "b", "c"), []join.Pair{{1, 1}}},
		{service(1, "a", ""), service(1, "a"), []join.Pair{{0, 0}}},
		{service(1, "a", "a"), service(1, "a", "a"), []join.Pair{{0, 0}, {1, 1}}}, // a clone stays a disk of its own
	} {
		pairs, err := join.Match(c.first, c.second, false)
		check.NoError(t, err)
		check.DeepEqual(t, pairs, c.want)
	}
}

func TestWhatMayBeACloneNeedsTheUsersWord(t *testing.T) {
	for _, c := range []struct {
		second join.Service
		want   []join.Pair
	}{
		{service(2, "a", "b"), []join.Pair{{0, 0}, {1, 1}}},
		{service(1, "b", "a"), []join.Pair{{1, 0}, {0, 1}}},
		{service(1, "a", "-", "b"), []join.Pair{{0, 0}, {1, 2}}},
	} {
		_, err := join.Match(service(1, "a", "b"), c.second, false)
		check.That(t, errors.Is(err, join.ErrUnvouched), "got %v", err)
		pairs, err := join.Match(service(1, "a", "b"), c.second, true)
		check.NoError(t, err)
		check.DeepEqual(t, pairs, c.want)
	}
}

func TestNoWordJoinsDifferentDisks(t *testing.T) {
	larger, coarser := service(1, "a"), service(1, "a")
	larger.Disks[0].Size *= 2
	coarser.Disks[0].BlockSize = 4096
	for _, c := range []struct {
		first, second join.Service
		want          string
	}{
		{service(1, "a"), service(1, "b"), "no disk in common"},
		{service(1, ""), service(1, ""), "no disk in common"},
		{service(1, "a", ""), service(1, "a", ""), "LUN 1 has no WWID"},
		{service(1, "a"), service(1, "a", ""), "LUN 1 has no WWID"},
		{service(1, "a", "b"), service(1, "a", "c"), "LUN 1 is another disk"},
		{service(1, "a"), service(1, "a", "a"), "several LUNs"},
		{service(1, "a", "a"), service(1, "-", "-", "a"), "several LUNs"},
		{service(1, "a"), larger, "and 2097152 in blocks of 512"},
		{service(1, "a"), coarser, "in blocks of 4096"},
	} {
		_, err := join.Match(c.first, c.second, true)
		check.ErrorHas(t, err, c.want)
	}
}
