package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"testing"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestSystemdHearsOfReadinessAndStrangersAreRefused(t *testing.T) {
	dir := rundir.Dir(t.TempDir())
	systemd, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: string(dir) + "/notify"})
	check.NoError(t, err)
	defer systemd.Close()
	t.Setenv("NOTIFY_SOCKET", string(dir)+"/notify")
	ctx, stop := context.WithCancel(t.Context())
	var service errgroup.Group
	service.Go(func() error { return Run(ctx, Config{Dir: dir, Machine: attach.Machine{Log: zerolog.Nop()}}) })
	b := make([]byte, 64)
	n, err := systemd.Read(b)
	check.That(t, err == nil && string(b[:n]) == "READY=1", "got %q, %v", b[:n], err)

	for sent, want := range map[string]string{
		`{"Version":2,"Operation":{}}`:       "speaks version 1 of its protocol, and this srpinit version 2",
		`{"Version":1,"Operation":"attach"}`: "another network namespace",
		`{"Version":1,"Operation":"dance"}`:  `no operation "dance"`,
		`{"Version":1,"Operation":7}`:        "cannot unmarshal",
	} {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", dir.Socket())
		check.NoError(t, err)
		var answer api.Response
		_, err = io.WriteString(conn, sent)
		check.NoError(t, errors.Join(err, json.NewDecoder(conn).Decode(&answer), conn.Close()))
		check.ErrorHas(t, convert.DecodeFailures(answer.Failures)[0], want)
	}
	stop()
	check.NoError(t, service.Wait())
	check.Equal(t, dir.Daemon(), "")
}

func TestNoRivalStartsWhileTheRootsServiceRestarts(t *testing.T) {
	dir := rundir.Dir(t.TempDir())
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	cfg := Config{Dir: dir, Machine: attach.Machine{Log: zerolog.Nop()}}
	check.NoError(t, SuperviseRoot(dir, func() error {
		check.ErrorHas(t, Run(ended, cfg), "supervises the service that carries the root")
		own := cfg
		own.ForRoot = true
		return Run(ended, own)
	}))
	check.NoError(t, Run(ended, cfg))
}
