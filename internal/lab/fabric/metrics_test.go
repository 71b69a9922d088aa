//go:build lab

package fabric

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// scraped has the value of each series, by its name and labels.
type scraped map[string]float64

func scrapeClient(t *testing.T) scraped {
	t.Helper()
	out := on(t, "client", `exec 3<>/dev/tcp/127.0.0.1/9479; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3`)
	found := make(scraped)
	for _, match := range regexp.MustCompile(`(?m)^srpinit_(.*) (\S+)$`).FindAllStringSubmatch(out, -1) {
		value, err := strconv.ParseFloat(match[2], 64)
		check.NoError(t, err)
		found[match[1]] = value
	}
	return found
}

func awaitSeries(t *testing.T, want scraped) (got scraped) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(200 * time.Millisecond) {
		got = scrapeClient(t)
		matches := true
		for name, value := range want {
			have, found := got[name]
			matches = matches && found && have == value
		}
		if matches {
			return got
		}
		check.That(t, time.Now().Before(deadline), "want %v\ngot %v", want, got)
	}
}

// lasting returns the series whose labels must survive a new login.
func (s scraped) lasting() (names []string) {
	for name := range s {
		if strings.Contains(name, `target="t"`) && !strings.Contains(name, "_info{") &&
			!strings.HasPrefix(name, "health_cause") {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func TestStatsAndMetricsOnFourPaths(t *testing.T) {
	const (
		path    = `{local_port="softib1:1",target="t",target_port="` + highGID + `"}`
		running = `target_paths_running{target="t"}`
		disk    = `{lun="1",target="t",wwid="` + lun1WWID + `"}`
	)
	begin(t)
	format(t, 1, "one")
	startMultipathd(t, queueForever)
	on(t, "client", "ip link set lo up")
	config := configure(t, oneMount+"metrics: 127.0.0.1:9479\ntimeout: 170s")
	srpinit(t, 0, "up --require-all"+config)

	t.Run("stats", func(t *testing.T) {
		device := mountedOn(t, "/mnt/a")
		// udev reads a disk after each change, and stats would count that too.
		on(t, "client", "umount /mnt/a; "+udevadm+"settle; "+udevadm+"control --stop-exec-queue")
		t.Cleanup(func() { on(t, "client", udevadm+"control --start-exec-queue; "+udevadm+"settle") })
		labtest.CompareStatsWithFio(t, program, device, 4)
		table := srpinit(t, 0, "stats"+config, "\nt/1 ", "softib1:1 "+highGID)
		t.Log("\n" + table)
		check.That(t, !regexp.MustCompile(`.{101}`).MatchString(table), "it is too wide")
	})
	format(t, 1, "one")
	srpinit(t, 0, "up"+config)
	log := startDaemon(t, config)
	await(t, "the metrics", func() bool { return strings.Contains(log(), "serving metrics") })
	before := awaitSeries(t, scraped{
		"health": 0, running: 4, "disk_paths_running" + disk: 4, `mount_up{mount="/mnt/a"}`: 1,
	})

	// The kernel removes the session, as it does after dev_loss_tmo.
	found := sessions(t, "status")
	lost := found[slices.IndexFunc(found, func(s session) bool { return s.Port == "softib1:1" && s.Address == highGID })]
	enable := disable(t, "0102")
	down := awaitSeries(t, scraped{"health": 1, "path_up" + path: 0, running: 2, "disk_health" + disk: 1})
	host := strings.TrimPrefix(lost.Path, "host")
	on(t, "client", "echo 1 >/sys/class/srp_remote_ports/port-"+host+":1/delete\n"+
		"while [ -e /sys/class/scsi_host/host"+host+" ]; do sleep 0.1; done")
	removed := awaitSeries(t, scraped{"health": 1, "path_up" + path: 0, `target_paths_wanted{target="t"}`: 4})
	check.DeepEqual(t, removed.lasting(), before.lasting())
	check.That(t, removed["path_down_seconds"+path] > down["path_down_seconds"+path], "the time down has not grown")
	srpinit(t, 1, "status --check"+config)
	t.Log("\n" + srpinit(t, 0, "stats"+config, " lost "))

	enable()
	after := awaitSeries(t, scraped{"health": 0, "path_up" + path: 1, "path_down_seconds" + path: 0, running: 4})
	check.DeepEqual(t, after.lasting(), before.lasting())
	for _, name := range before.lasting() {
		check.That(t, !strings.Contains(name, "_total{") || after[name] >= before[name], "%s has fallen", name)
		check.That(t, !regexp.MustCompile(`host\d|/dev/`).MatchString(name), "%s names a device", name)
	}
	check.Equal(t, after[strings.Replace("path_reconnects_total"+path, "softib1", "softib0", 1)], 1)

	srpinit(t, 0, "down"+config)
	srpinit(t, 1, "status --check"+config)
	awaitSeries(t, scraped{"health": 2, running: 0, `target_up{target="t"}`: 0, `mount_up{mount="/mnt/a"}`: 0})
}
