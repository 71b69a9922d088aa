//go:build lab

package ib

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/srpinit/srpinit/internal/localport/simport"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func rulesFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "srp_daemon.conf")
	check.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestSmokeRulesEqualSrpDaemons(t *testing.T) {
	l := start(t, "-t 12 -v")
	all := strings.Count(l.tool("ibsrpdm", "-c").stdout, "\n")
	gid := simport.GID(5).String()
	const every, some, none = "every", "some", "none"
	for name, c := range map[string]struct{ rules, allows string }{
		"empty file": {"", every},
		"comments":   {"# nothing\n\n#d\n", every},
		"no match":   {"d ioc_guid=1\nd pkey=7fff\nd pkey=0\nd dgid=fe80\n", every},
		"deny all":   {"d\n", none},
		"first match": {
			"D ioc_guid=0002c90300000005\nA ioc_guid=0002c90301000005,max_sect=8\na queue_size=3\nd\n", some,
		},
		"options in order": {"a   queue_size=128,max_cmd_per_lun=32,max_sect=32768\n", every},
		"separators":       {"a tl_retry_count=2 ch_count=02\tmax_sect=1,  allow_ext_sg=1,\n", every},
		"other options":    {"a sg_tablesize=2048,comp_vector=0,cmd_sg_entries=255\n", every},
		"repeated option":  {"a max_sect=1,queue_size=2,max_sect=3\n", every},
		"unusable options": {"a queue_size=,tl_retry_count=9,max_sect=9999999999999999\n", every},
		"repeated key":     {"a ioc_guid=1,ioc_guid=2c90300000006\nd\n", some},
		"anded keys": {
			"a ioc_guid=0002c90300000005,id_ext=0102C90300000005\na ioc_guid=0002c90300000006,pkey=1\nd\n", some,
		},
		"service_id":   {"d service_id=0102c90300000006\n", some},
		"dgid":         {"a dgid=" + strings.ToUpper(gid) + "\nd\n", some},
		"short dgid":   {"a dgid=" + gid[:16] + strings.TrimLeft(gid[16:], "0") + "\nd\n", some},
		"pkey":         {"a pkey=ffff,max_sect=4\nd\n", every},
		"limited pkey": {"a pkey=7fff\nd\n", none},
		"long pkey":    {"d pkey=10000ffff\n", none},
		"empty values": {"a id_ext=,dgid= pkey=,ioc_guid=1,ioc_guid=,queue_size=7\nd\n", every},
		"no blank":     {"apkey=ffff\nd\n", every},
	} {
		path := rulesFile(t, c.rules)
		want := l.tool("srp_daemon", "-oacn", "-f", path).stdout
		allowed := strings.Count(want, "\n")
		holds := map[string]bool{every: allowed == all, some: allowed > 0 && allowed < all, none: allowed == 0}
		check.That(t, holds[c.allows], "%s: srp_daemon allows %d of %d", name, allowed, all)

		var stderr strings.Builder
		cmd := l.command(program, "list", "--via", "sim:2", "-c", "--rules", path, "--initiator-ext", "target-guid")
		cmd.Stderr = &stderr
		got, err := cmd.Output()
		check.That(t, string(got) == want, "%s: got\n%swant\n%s", name, got, want)
		exit, failed := errors.AsType[*exec.ExitError](err)
		check.That(t, err == nil && allowed > 0 || failed && exit.ExitCode() == 3 && allowed == 0, "%s: %v", name, err)
		said := strings.Contains(stderr.String(), fmt.Sprintf("the rules skip %d of %d services", all-allowed, all))
		check.That(t, said == (allowed < all), "%s: stderr is %q", name, &stderr)
	}
}

// srp_daemon silently drops a service whose line outgrows its buffer. The kernel has no such limit.
func TestSmokeLongLinesAreKept(t *testing.T) {
	l := start(t, "-t 2")
	options := strings.Repeat(",max_cmd_per_lun=100", 5)
	path := rulesFile(t, "a "+options[1:]+"\n")
	check.Equal(t, l.tool("srp_daemon", "-oacn", "-f", path).stdout, "")
	want := strings.ReplaceAll(l.tool("srp_daemon", "-oacn", "-f", os.DevNull).stdout, "\n", options+"\n")
	check.Equal(t, strings.Count(want, "\n"), 2)
	wantLines(t, l.list("-c", "--rules", path, "--initiator-ext", "target-guid"), want)
}

func TestSmokeWatchFollowsRules(t *testing.T) {
	l := start(t, "-t 2")
	path := rulesFile(t, "d ioc_guid=0002c90300000003\na queue_size=5\n")
	want := l.tool("srp_daemon", "-oacn", "-f", path).stdout
	cmd := l.command(program, "list", "--watch", "--via", "sim:2", "--rules", path, "--initiator-ext", "target-guid")
	stdout, err := cmd.StdoutPipe()
	check.NoError(t, err)
	stderr, err := cmd.StderrPipe()
	check.NoError(t, err)
	check.NoError(t, cmd.Start())
	events := bufio.NewScanner(stdout)
	log := bufio.NewScanner(stderr)
	expect := func(lines *bufio.Scanner, part string) {
		t.Helper()
		check.That(t, lines.Scan() && strings.Contains(lines.Text()+"\n", part), "got %q, want %q", lines.Text(), part)
	}
	expect(events, "added sim:2 "+want)
	expect(log, "the rules skip 1 of ")
	l.control(`Unlink "h3"`)
	expect(log, "the rules skip 0 of 1 services")
	l.control(`Unlink "h4"`)
	expect(events, "removed sim:2 "+want)
	check.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
	check.That(t, !events.Scan(), "there was also %q", events.Text())
	check.NoError(t, cmd.Wait())
}
