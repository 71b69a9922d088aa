//go:build lab

package monitoring

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

type rule struct {
	Alert, Expr string
	Annotations struct{ Summary string }
}

func rules(t *testing.T) []rule {
	t.Helper()
	var file struct{ Groups []struct{ Rules []rule } }
	check.NoError(t, yaml.Unmarshal([]byte(read(t, shipped+"alerts.yml")), &file))
	check.Equal(t, len(file.Groups), 1)
	return file.Groups[0].Rules
}

func TestSmokeEachAlertFiresAndStaysQuiet(t *testing.T) {
	labtest.Run(t, tool(t, "promtool"), "check", "rules", "--lint-fatal", shipped+"alerts.yml")
	labtest.Run(t, tool(t, "promtool"), "test", "rules", shipped+"alerts_test.yml")
	tests := read(t, shipped+"alerts_test.yml")
	for _, r := range rules(t) {
		labtest.WantText(t, tests, "alertname: "+r.Alert+"\n", "alertname: "+r.Alert+", exp_alerts: []")
		labtest.WantText(t, read(t, "../../../docs/monitoring.md"), "`"+r.Alert+"`")
	}
}

// host is a daemon with the target a on two paths, and an optional mount that cannot be made.
type host struct {
	program, config string
	// spare is the second path's target port.
	spare                  string
	metrics                string
	stopTarget, stopDaemon func()
}

func startHost(t *testing.T) host {
	t.Helper()
	dir := t.TempDir()
	h := host{program: dir + "/srpinit", config: dir + "/config.yaml"}
	labtest.Run(t, "env", "CGO_ENABLED=0", "go", "build", "-o", h.program, "../../../cmd/srpinit")
	first, second := loopback(t), loopback(t)
	h.spare = second + ":5555"
	write(t, dir+"/a.img", strings.Repeat("data", 1<<18))
	_, h.stopTarget = start(t, "a.img", h.program, "target", "--ioc-guid", "1", "--listen", first, dir+"/a.img")
	start(t, "a.img", h.program, "target", "--ioc-guid", "1", "--listen", second, dir+"/a.img")
	write(t, h.config, `metrics: 127.0.0.1:0
run_dir: `+dir+`/run
via: `+loopback(t)+`
recovery.packet_lifetime: 1ms
targets: [{name: a, address: ["`+first+`:5555", "`+h.spare+`"], frontend: socket}]
mounts: [{source: LABEL=absent, path: `+dir+`/mnt, optional: true}]`)
	match, stop := start(t, `(?s)serving metrics address=(\S+).*up: `, h.program, "daemon", "--config", h.config)
	h.metrics, h.stopDaemon = match[1], stop
	return h
}

func (h host) run(t *testing.T, args ...string) string {
	t.Helper()
	return labtest.Run(t, h.program, append(args, "--config", h.config)...)
}

func (h host) readDisk(t *testing.T) {
	t.Helper()
	uri := regexp.MustCompile(`nbd\+unix:[^"]+`).FindString(h.run(t, "status", "--json"))
	labtest.Run(t, "nbdcopy", uri, "null:")
}

func TestSmokeQueriesFindDataInARealPrometheus(t *testing.T) {
	h := startHost(t)
	p := startPrometheus(t, h.metrics)
	p.await(t, `srpinit_target_paths_running{target="a"} == 2`, "")
	h.readDisk(t)
	t.Run("dashboard", func(t *testing.T) { checkDashboard(t, p) })

	t.Run("promtool's lint", func(t *testing.T) {
		labtest.Run(t, "bash", "-o", "pipefail", "-c", `curl -sSf --noproxy '*' "$1" | "$0" check metrics`,
			tool(t, "promtool"), "http://"+h.metrics+"/metrics")
	})

	// Only the optional mount is wrong so far. With any threshold, each rule must match real series.
	alerts := make(map[string]rule)
	for _, r := range rules(t) {
		alerts[r.Alert] = r
		check.That(t, (len(p.query(t, r.Expr)) > 0) == (r.Alert == "SRPStorageDegraded"), "%s gives %v", r.Alert,
			p.query(t, r.Expr))
		p.await(t, regexp.MustCompile(`(==|>) [\d.]+`).ReplaceAllString(strings.Split(r.Expr, "unless")[0], ">= 0"),
			r.Annotations.Summary)
	}
	holds := func(alert string) { p.await(t, alerts[alert].Expr, alerts[alert].Annotations.Summary) }

	h.run(t, "logout", "--drain", h.spare)
	holds("SRPPathLeftDrained")
	check.Equal(t, len(p.query(t, alerts["SRPPathDown"].Expr)), 0)
	check.Equal(t, len(p.query(t, "("+alerts["SRPStorageDegraded"].Expr+`) and {target="a",job="srpinit"}`)), 0)

	h.stopTarget()
	holds("SRPPathDown")
	holds("SRPStorageFailed")
	h.stopDaemon()
	holds("SRPMetricsMissing")
}

func checkDashboard(t *testing.T, p prometheus) {
	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct {
			Title   string
			Targets []struct{ Expr, LegendFormat string }
		}
	}
	check.NoError(t, json.Unmarshal([]byte(read(t, shipped+"dashboard.json")), &dashboard))
	check.That(t, len(dashboard.Panels) > 0, "there is no panel")
	variables := strings.NewReplacer("$instance", ".*", "$target", "a", "$__rate_interval", "2m")
	for _, v := range dashboard.Templating.List {
		if v.Type == "query" {
			parts := regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).FindStringSubmatch(v.Query)
			check.That(t, parts != nil, "cannot run %s", v.Query)
			p.await(t, variables.Replace(parts[1]), "{{"+parts[2]+"}}")
		}
	}
	for _, panel := range dashboard.Panels {
		check.That(t, len(panel.Targets) > 0, "%s has no query", panel.Title)
		for _, target := range panel.Targets {
			p.await(t, variables.Replace(target.Expr), target.LegendFormat)
		}
	}
}
