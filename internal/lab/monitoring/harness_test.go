//go:build lab

package monitoring

import (
	"encoding/json"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const shipped = "../../../packaging/monitoring/"

// tool returns the path of one of Prometheus's programs.
func tool(t *testing.T, name string) string {
	t.Helper()
	setup := exec.CommandContext(t.Context(), "./setup")
	setup.Stderr = os.Stderr
	dir, err := setup.Output()
	check.NoError(t, err)
	return filepath.Join(strings.TrimSpace(string(dir)), name)
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	check.NoError(t, err)
	return string(text)
}

func write(t *testing.T, path, text string) {
	t.Helper()
	check.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func loopback(t *testing.T) string {
	t.Helper()
	addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(t, err)
	return addr.String()
}

// start runs a program until stop is called or the test ends. It waits for a match in its output, and returns that.
func start(t *testing.T, pattern, program string, args ...string) (match []string, stop func()) {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	check.NoError(t, err)
	defer log.Close()
	cmd := labtest.Command(t, program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	check.NoError(t, cmd.Start())
	stop = func() {
		_ = cmd.Process.Signal(syscall.SIGTERM) // it may have ended
		_ = cmd.Wait()
	}
	t.Cleanup(func() {
		stop()
		if t.Failed() {
			t.Logf("%s %s:\n%s", program, args[0], read(t, log.Name()))
		}
	})
	await(t, program+" to print "+pattern, func() bool {
		match = regexp.MustCompile(pattern).FindStringSubmatch(read(t, log.Name()))
		return match != nil
	})
	return match, stop
}

// await polls for a condition. No guest has to boot here, so it gives up sooner than the other labs.
func await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(50 * time.Millisecond) {
		check.That(t, time.Now().Before(deadline), "gave up waiting for %s", what)
	}
}

// prometheus is the address of a server.
type prometheus string

// startPrometheus has one scrape an address.
func startPrometheus(t *testing.T, scraped string) prometheus {
	t.Helper()
	dir := t.TempDir()
	write(t, dir+"/prometheus.yml", `global: {scrape_interval: 500ms}
scrape_configs: [{job_name: srpinit, static_configs: [{targets: ["`+scraped+`"]}]}]`)
	match, _ := start(t, `(?s)Listening on" address=(\S+).*ready to receive|ready to receive.*Listening on" address=(\S+)`,
		tool(t, "prometheus"), "--config.file", dir+"/prometheus.yml", "--storage.tsdb.path", dir+"/data",
		"--web.listen-address", "127.0.0.1:0")
	return prometheus(match[1] + match[2])
}

// query returns the labels of each series that an expression has now.
func (p prometheus) query(t *testing.T, expr string) (found []map[string]string) {
	t.Helper()
	response, err := http.Get("http://" + string(p) + "/api/v1/query?query=" + url.QueryEscape(expr))
	check.NoError(t, err)
	defer response.Body.Close()
	var answer struct {
		Error string
		Data  struct {
			Result []struct{ Metric map[string]string }
		}
	}
	check.NoError(t, json.NewDecoder(response.Body).Decode(&answer))
	check.That(t, answer.Error == "", "%s: %s", expr, answer.Error)
	for _, series := range answer.Data.Result {
		found = append(found, series.Metric)
	}
	return found
}

// await waits until an expression has data, and checks that it has the labels that a template uses.
func (p prometheus) await(t *testing.T, expr, template string) {
	t.Helper()
	var found []map[string]string
	await(t, "data from "+expr, func() bool {
		found = p.query(t, expr)
		return len(found) > 0
	})
	for _, used := range regexp.MustCompile(`\{\{ *(?:\$labels\.)?(\w+) *}}`).FindAllStringSubmatch(template, -1) {
		check.That(t, found[0][used[1]] != "", "%s has no label %s: %v", expr, used[1], found[0])
	}
}
