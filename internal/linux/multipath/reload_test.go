package multipath

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestWithoutPath(t *testing.T) {
	const (
		head  = "1 queue_if_no_path 1 alua "
		pair  = "service-time 0 2 2 8:16 1 1 8:32 1 1"
		one   = "round-robin 0 1 1 8:48 1000"
		table = head + "2 2 " + pair + " " + one
	)
	for _, c := range []struct{ table, number, want string }{
		{table, "8:16", head + "2 2 service-time 0 1 2 8:32 1 1 " + one},
		{table, "8:48", head + "1 1 " + pair},
		{table, "8:1", table},
		{head + "2 2 " + one + " " + pair, "8:48", head + "1 1 " + pair},
		{"0 0 1 1 " + one, "8:48", "0 0 0 0"},
	} {
		got, err := withoutPath(c.table+" ", c.number)
		check.NoError(t, err)
		check.Equal(t, got, c.want)
	}
	words := strings.Fields(table)
	for n := range words {
		_, err := withoutPath(strings.Join(words[:n], " "), "8:16")
		check.ErrorHas(t, err, "is not a multipath table")
	}
}

func TestObstacle(t *testing.T) {
	d := serve(t, map[string]string{
		"show paths raw format %d|%t|%T": "sda|active|ready\nsdb|active|ghost\nsdc|failed|ready\nsdd|active|faulty\n",
	})
	for name, want := range map[string]string{
		"sda": "", "sdb": "it is on standby", "sdc": "multipathd shows it as failed and ready",
		"sdd": "multipathd shows it as active and faulty", "sde": "multipathd does not watch it",
	} {
		got, err := d.Obstacle(t.Context(), Map{}, blockdev.Device{Root: d.Root, Path: "/dev/" + name})
		check.NoError(t, err)
		check.Equal(t, got, want)
	}
}
