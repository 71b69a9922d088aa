//go:build lab

package fabric

import (
	"archive/tar"
	"compress/gzip"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// openReport has the client write a report, and returns its files by their names below the top directory.
func openReport(t *testing.T, command string) map[string]string {
	t.Helper()
	shared := filepath.Join(labtest.Dir(), "report.tar.gz")
	t.Log(on(t, "client", "rm -f /tmp/r.tar.gz; time "+command+" --output /tmp/r.tar.gz; ls -l /tmp/r.tar.gz\n"+
		"[ $(stat -c %a /tmp/r.tar.gz) = 600 ]; cat /tmp/r.tar.gz >"+shared))
	f, err := os.Open(shared)
	check.NoError(t, err)
	defer f.Close()
	plain, err := gzip.NewReader(f)
	check.NoError(t, err)
	files := make(map[string]string)
	for archive := tar.NewReader(plain); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			t.Log(files["index.txt"])
			return files
		}
		check.NoError(t, err)
		content, err := io.ReadAll(archive)
		check.NoError(t, err)
		_, name, _ := strings.Cut(header.Name, "/")
		files[name] = string(content)
	}
}

// wantFiles checks the content of the files that match each pattern.
func wantFiles(t *testing.T, files map[string]string, want map[string][]string) {
	t.Helper()
	for pattern, parts := range want {
		text := pattern + ":\n"
		for name, content := range files {
			if matches, _ := filepath.Match(pattern, name); matches {
				text += content
			}
		}
		wantText(t, text, parts...)
	}
}

func wantWidth(t *testing.T, text string, columns int) {
	t.Helper()
	t.Log(text)
	for line := range strings.Lines(text) {
		if utf8.RuneCountInString(strings.TrimRight(line, "\r\n")) > columns {
			t.Errorf("this line has over %d columns: %s", columns, line)
		}
	}
}

// wantOneDiagnosis checks that a report's doctor names each path that its status finds at fault.
func wantOneDiagnosis(t *testing.T, files map[string]string, level string, lost int) {
	t.Helper()
	var status struct {
		Health struct {
			Level    string
			Findings []struct {
				Level      string
				LocalPort  string `json:"local_port"`
				TargetPort string `json:"target_port"`
			}
		}
	}
	check.NoError(t, json.Unmarshal([]byte(files["status.json"]), &status))
	check.Equal(t, status.Health.Level, level)
	check.Equal(t, len(status.Health.Findings), lost)
	for _, f := range status.Health.Findings {
		wantText(t, files["doctor.txt"], f.Level+": target t: the path from "+f.LocalPort+" to "+f.TargetPort)
	}
}

func TestReport(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	startMultipathd(t, "")
	config := configure(t, oneMount+"queue_depth: 32\n"+likeHardware)
	srpinit(t, 0, "up"+config)
	log := startDaemon(t, config)
	await(t, "the daemon", func() bool { return strings.Contains(log(), "the daemon is ready") })
	hosts := on(t, "client", "ls /sys/class/scsi_host")

	files := openReport(t, program+" report"+config)
	wantFiles(t, files, map[string][]string{
		"version.txt":            {"srpinit "},
		"system.txt":             {"Linux version", "resident process: process "},
		"status.txt":             {lun1WWID, "4 of 4 paths", "/mnt/a"},
		"doctor.txt":             {"t at " + targetGUID, "with 4 of its 4 paths", "health   ok"},
		"identity.txt":           {"softib0:1", "softib1:1", "LIO"},
		"settings.txt":           {"file /tmp/config.yaml:3", "tunable queue_depth", "source=t/1"},
		"config/config.yaml":     {oneMount},
		"records/kernel/host*":   {`"version"`},
		"records/daemon/up/*":    {"/mnt/a"},
		"logs/daemon-stderr.log": {"the daemon is ready"},
		"logs/kernel.txt":        {"ib_srp: new target", "Attached SCSI disk", "EXT4-fs"},
		"ports/rdma.txt":         {"softib1/ports/1\n  state: 4: ACTIVE", "gids/0: fe80:", "pkeys/0: 0xffff"},
		"ports/network.txt":      {"/sys/class/net/eth0\n  operstate: up"},
		"ports/addresses.txt":    {"eth0 192.0.2.3/24"},
		"disks.txt":              {"fast_io_fail_tmo: 5", lowGID[:4] + ":", lun1WWID, "block/sd"},
		"mounts.txt":             {" /mnt/a "},
		"multipath/maps.txt":     {"dm/uuid: mpath-3" + lun1WWID[4:], "slaves/sd"},
		"multipath/topology.txt": {lun1WWID[4:], "active ready running"},
		"multipath/paths.txt":    {"hcil", "ready"},
	})
	wantOneDiagnosis(t, files, "ok", 0)
	wantWidth(t, files["doctor.txt"], 100)
	check.That(t, !strings.Contains(files["index.txt"], " failed "), "a part has failed")
	check.Equal(t, on(t, "client", "ls /sys/class/scsi_host"), hosts)
	for _, s := range sessions(t, "status"+config) {
		check.Equal(t, s.State, "running")
	}

	files = openReport(t, "setpriv --reuid 65534 --regid 65534 --clear-groups "+program+" report"+config)
	wantFiles(t, files, map[string][]string{
		"system.txt": {"this report: 65534"}, "status.txt": {lun1WWID}, "ports/rdma.txt": {"ACTIVE"},
	})

	pull(t, clientHigh)
	on(t, "client", "while grep -q ACTIVE /sys/class/infiniband/softib1/ports/1/state; do sleep 0.1; done")
	files = openReport(t, program+" report"+config)
	wantFiles(t, files, map[string][]string{
		"status.txt":             {"2 of 4 paths"},
		"doctor.txt":             {"softib1:1 is down", "health   warning  degraded: "},
		"ports/rdma.txt":         {"softib1/ports/1\n  state: 1: DOWN"},
		"multipath/topology.txt": {lun1WWID[4:]},
	})
	wantOneDiagnosis(t, files, "degraded", 2)
	wantWidth(t, files["doctor.txt"], 100)
	wantWidth(t, on(t, "client", "mkdir -p /dev/pts; mountpoint -q /dev/pts || mount -t devpts pts /dev/pts\n"+
		"! script -qec 'stty cols 72; "+program+" doctor t"+config+"' /dev/null </dev/null"), 72)
}
