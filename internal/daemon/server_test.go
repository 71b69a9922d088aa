package daemon

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestSystemdHearsOfReadiness(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "notify")
	systemd, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: socket})
	check.NoError(t, err)
	defer systemd.Close()
	t.Setenv("NOTIFY_SOCKET", socket)

	newHarness(t)
	b := make([]byte, 64)
	n, err := systemd.Read(b)
	check.NoError(t, err)
	check.Equal(t, string(b[:n]), "READY=1")
}

func TestAStoppedDaemonReleasesItsLock(t *testing.T) {
	h := newHarness(t)
	check.Equal(t, h.dir.Daemon(), strconv.Itoa(os.Getpid()))
	h.stop()
	check.Equal(t, h.dir.Daemon(), "")
}

func TestBadRequestsAreRefused(t *testing.T) {
	h := newHarness(t)
	for sent, want := range map[string]string{
		`{"Version":2,"Operation":{}}`:       "speaks version 1 of its protocol, and this srpinit version 2",
		`{"Version":1,"Operation":"attach"}`: "another network namespace",
		`{"Version":1,"Operation":"dance"}`:  `no operation "dance"`,
		`{"Version":1,"Operation":7}`:        "cannot unmarshal",
	} {
		conn, err := new(net.Dialer).DialContext(h.context(), "unix", h.dir.Socket())
		check.NoError(t, err)
		_, err = io.WriteString(conn, sent)
		check.NoError(t, err)
		var answer api.Response
		check.NoError(t, json.NewDecoder(conn).Decode(&answer))
		check.NoError(t, conn.Close())
		check.ErrorHas(t, convert.DecodeFailures(answer.Failures)[0], want)
	}
}

func TestNoOtherDaemonStartsWhileThatOfTheRootRestarts(t *testing.T) {
	dir := rundir.Dir(t.TempDir())
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	cfg := Config{Dir: dir, Env: localport.Env{Log: zerolog.Nop()}}
	check.NoError(t, SuperviseRoot(dir, func() error {
		check.ErrorHas(t, Run(ended, cfg), "supervises the daemon that serves the root file system")
		own := cfg
		own.ForRoot = true
		return Run(ended, own)
	}))
	check.NoError(t, Run(ended, cfg))
}
