//go:build lab

package fabric

import (
	"slices"
	"strings"
	"testing"
	"time"
)

const withMetrics = "\nmetrics: 127.0.0.1:9479\ntimeout: 170s"

func (v verdict) is(level, cause string) bool {
	return v.Level == level && (cause == "" || slices.Contains(strings.Fields(v.causes()), cause))
}

// awaitVerdict waits until status has a level and a cause, and checks that doctor and the metrics have them too.
func awaitVerdict(t *testing.T, config, level, cause string) {
	t.Helper()
	wantLook := func(command string, patience time.Duration) {
		t.Helper()
		deadline := time.Now().Add(patience)
		v, code := verdictOf(t, command+config)
		for !v.is(level, cause) && time.Now().Before(deadline) {
			v, code = verdictOf(t, command+config)
		}
		if !v.is(level, cause) || (code == 0) != (level == "ok") {
			t.Errorf("%s: exit %d with %+v, want %s: %s", command, code, v, level, cause)
		}
	}
	wantLook("status --check", time.Minute)
	wantLook("doctor --timeout 20s", 0)
	series := awaitSeries(t, scraped{"health": float64(slices.Index([]string{"ok", "degraded", "failed"}, level))})
	for name := range series {
		if strings.HasPrefix(name, `health_cause{cause="`+cause+`"`) {
			return
		}
	}
	if cause != "" {
		t.Errorf("the metrics lack the cause %s: %v", cause, series)
	}
}

// wantUp checks the exit code and the diagnosis of an up.
func wantUp(t *testing.T, args string, want int, level, cause string) {
	t.Helper()
	v, code := verdictOf(t, "up"+args)
	if !v.is(level, cause) || code != want {
		t.Errorf("up%s: exit %d with %+v, want %d and %s: %s\n%s", args, code, v, want, level, cause,
			on(t, "client", "cat /tmp/stderr"))
	}
}

// startMonitored starts a daemon for a config file, and waits for its metrics.
func startMonitored(t *testing.T, text string) (config string) {
	t.Helper()
	on(t, "client", "ip link set lo up")
	config = configure(t, text+withMetrics)
	log := startDaemon(t, config)
	await(t, "the metrics", func() bool { return strings.Contains(log(), "serving metrics") })
	return config
}

func TestVerdictsAgreeOnPaths(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	startMultipathd(t, queueForever)
	config := startMonitored(t, "targets: [{name: t, address: "+targetGUID+", paths: 3}]\n"+
		"mounts: [{source: t/1, path: /mnt/a}]")
	awaitVerdict(t, config, "ok", "")

	srpinit(t, 0, "logout --force "+sessions(t, "status")[0].Path)
	awaitVerdict(t, config, "degraded", "path_lost")
	srpinit(t, 0, "up"+config)
	awaitVerdict(t, config, "ok", "")

	on(t, "client", "mount -o remount,abort /mnt/a || true") // which fails if it has worked at once
	awaitVerdict(t, config, "failed", "mount_dead")
	wantUp(t, config, 1, "failed", "mount_dead")
	on(t, "client", "umount /mnt/a")
	wantUp(t, config, 0, "ok", "")

	pull(t, clientHigh)
	awaitVerdict(t, config, "degraded", "too_few_paths")
	wantUp(t, config+" --timeout 8s", 7, "degraded", "path_down")
}

func TestVerdictsAgreeOnRefusals(t *testing.T) {
	begin(t)
	low, high := disable(t, "0002"), disable(t, "0102")
	config := startMonitored(t, "targets: [{name: t, address: "+targetGUID+"}]")
	awaitVerdict(t, config, "failed", "not_attached")
	wantUp(t, config+" --timeout 8s", 4, "failed", "not_attached")
	low()
	high()
	wantUp(t, config+" --require-all", 0, "ok", "")

	disable(t, "0102")
	awaitVerdict(t, config, "degraded", "refused")
	wantUp(t, config, 0, "degraded", "refused")
	wantScreen(t, config, "2 of 4 paths  degraded")
}

func TestVerdictsAgreeWithoutAdapters(t *testing.T) {
	begin(t)
	config := startMonitored(t, "targets: [{name: t, address: "+targetGUID+"}]")
	wantUp(t, config+" --require-all", 0, "ok", "")
	restore := func() {
		on(t, "client", `for n in 0 1; do
			[ -e /sys/class/infiniband/softib$n ] || rdma link add softib$n type rxe netdev eth$n; done`)
		pull(t, clientLow, clientHigh)() // the switch then tells OpenSM
	}
	t.Cleanup(restore)
	on(t, "client", "for n in 0 1; do timeout 60 rdma link delete softib$n; done")
	awaitVerdict(t, config, "failed", "no_adapter")
	wantUp(t, config+" --timeout 3s", 3, "failed", "no_adapter")
	wantScreen(t, config, "not attached  0 of 4 paths")
	restore()
	awaitVerdict(t, config, "ok", "")
}
