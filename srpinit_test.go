package srpinit_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/srpinit/srpinit"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

func TestMain(m *testing.M) {
	if name := os.Getenv(holdVariable); name != "" {
		holdOpen(name)
	}
	goleak.VerifyTestMain(m)
}

func tuned(items ...string) srpinit.Config { return srpinit.Config{Tunables: items} }

func open(t *testing.T, cfg srpinit.Config, targets ...string) *srpinit.Client {
	t.Helper()
	client, err := srpinit.Open(t.Context(), targets, cfg)
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, client.Close()) })
	return client
}

func disksOf(t *testing.T, client *srpinit.Client) []*srpinit.Disk {
	t.Helper()
	disks, err := client.Disks(t.Context())
	check.NoError(t, err)
	return disks
}

// wantWrite writes to a disk, and finds the data in the file behind it.
func (a *array) wantWrite(t *testing.T, disk *srpinit.Disk) {
	t.Helper()
	data := testbed.Random(10000)
	_, err := disk.WriteAt(data, 777)
	check.NoError(t, err)
	check.NoError(t, disk.Sync())
	stored, err := os.ReadFile(a.files[disk.LUN()])
	check.NoError(t, err)
	check.That(t, bytes.HasPrefix(stored[777:], data), "the file has other data")
}

func wantError(t *testing.T, err, class error, retryable bool) {
	t.Helper()
	check.ErrorIs(t, err, class)
	failure := check.ErrorAs[*srpinit.Error](t, err)
	check.That(t, failure.Retryable() == retryable, "Retryable is not %v for: %v", retryable, err)
	check.That(t, !strings.Contains(failure.Hint(), "--"), "the hint names a flag: %s", failure.Hint())
}

// watchLog returns a logger, and a channel that is closed once it has logged text.
func watchLog(text string) (*slog.Logger, <-chan struct{}) {
	seen := make(chan struct{})
	w := logWatcher{[]byte(text), sync.OnceFunc(func() { close(seen) })}
	return slog.New(slog.NewTextHandler(w, nil)), seen
}

type logWatcher struct {
	text []byte
	seen func()
}

func (w logWatcher) Write(line []byte) (int, error) {
	if bytes.Contains(line, w.text) {
		w.seen()
	}
	return len(line), nil
}

func TestDisk(t *testing.T) {
	a := newArray(t)
	client := open(t, srpinit.Config{}, a.serve().name)
	disks := disksOf(t, client)
	check.Equal(t, len(disks), 2)
	for i, disk := range disks {
		check.Equal(t, disk.WWID(), a.disks[i].WWID())
		check.Equal(t, disksOf(t, client)[i], disk)
		a.wantWrite(t, disk)
	}
	n, err := disks[0].ReadAt(make([]byte, 10), diskSize-3)
	check.Equal(t, n, 3)
	check.Equal(t, err, io.EOF)
	_, err = disks[0].ReadAt(make([]byte, 10), -1)
	wantError(t, err, srpinit.ErrInvalid, false)
	check.NoError(t, disks[0].Discard(0, diskSize))
}

func TestFailuresOfOpen(t *testing.T) {
	a := newArray(t)
	good := a.serve().name
	refusing := a.serveAt(freeAddr(t), target.Config{Screen: func(req *srp.LoginReq) *connection.RejectError {
		return target.Refusal(req, srp.RejectChannelLimit)
	}}).name
	for name, test := range map[string]struct {
		targets   []string
		cfg       srpinit.Config
		class     error
		retryable bool
	}{
		"no target":   {class: srpinit.ErrInvalid},
		"bad target":  {targets: []string{"id_ext="}, class: srpinit.ErrInvalid},
		"bad tunable": {targets: []string{good}, cfg: tuned("depth=1"), class: srpinit.ErrInvalid},
		"no such LUN": {[]string{good}, srpinit.Config{LUNs: []uint64{7}}, srpinit.ErrNotFound, true},
		"refused":     {targets: []string{refusing}, class: srpinit.ErrRefused},
		"silent":      {[]string{freeAddr(t).String() + ":5555"}, tuned("timeout=50ms"), srpinit.ErrTimeout, true},
	} {
		t.Run(name, func(t *testing.T) {
			defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
			client, err := srpinit.Open(t.Context(), test.targets, test.cfg)
			check.That(t, client == nil, "a failed Open has returned a client")
			wantError(t, err, test.class, test.retryable)
		})
	}
	open(t, srpinit.Config{}, good) // no failure has kept its claim
}

func TestPartlyFailedOpen(t *testing.T) {
	a := newArray(t)
	refusing := newArray(t).serveAt(freeAddr(t), target.Config{Screen: func(req *srp.LoginReq) *connection.RejectError {
		return target.Refusal(req, srp.RejectChannelLimit)
	}})
	disks, err := open(t, srpinit.Config{}, refusing.name, a.serve().name).Disks(t.Context())
	wantError(t, err, srpinit.ErrPartial, false)
	check.ErrorIs(t, err, srpinit.ErrRefused)
	check.Equal(t, check.ErrorAs[*login.RejectError](t, err).Reason, srp.RejectChannelLimit)
	check.Equal(t, len(disks), 2)
	a.wantWrite(t, disks[0])
}

func TestDisksTriesAMissingLUNAgain(t *testing.T) {
	a := newArray(t)
	a.disks[1].SetAccess(1, scsi.AccessStandby)
	client := open(t, srpinit.Config{}, a.serve().name)
	disks, err := client.Disks(t.Context())
	wantError(t, err, srpinit.ErrPartial, true)
	check.ErrorIs(t, err, session.ErrStandby)
	check.Equal(t, len(disks), 1)

	a.disks[1].SetAccess(1, scsi.AccessOptimized)
	check.Equal(t, len(disksOf(t, client)), 2)
}

func TestContextLimitsOnlyItsCall(t *testing.T) {
	a := newArray(t)
	p := a.serve()
	ctx, cancel := context.WithCancel(t.Context())
	client, err := srpinit.Open(ctx, []string{p.name}, srpinit.Config{})
	cancel()
	check.NoError(t, err)
	defer client.Close()
	_, err = client.Disks(ctx)
	wantError(t, err, context.Canceled, false)
	_, err = srpinit.Open(ctx, []string{p.name}, srpinit.Config{})
	wantError(t, err, context.Canceled, false)

	disk := disksOf(t, client)[0]
	p.stop()
	a.serveAt(p.addr, target.Config{})
	a.wantWrite(t, disk) // even the reconnect does without ctx

	short, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err = srpinit.Open(short, []string{freeAddr(t).String() + ":5555"}, srpinit.Config{})
	wantError(t, err, srpinit.ErrTimeout, true)
	check.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestCloseEndsWaitingIO(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	a := newArray(t)
	p := a.serve()
	logger, paused := watchLog(`level=WARN msg="no path; I/O waits" address=` + p.name)
	client := open(t, srpinit.Config{Logger: logger}, p.name)
	disk := disksOf(t, client)[0]
	p.stop()
	<-paused
	written := make(chan error)
	go func() {
		_, err := disk.WriteAt(make([]byte, 512), 0)
		written <- err
	}()
	check.NoError(t, client.Close())
	wantError(t, <-written, net.ErrClosed, false)
	_, err := disk.ReadAt(make([]byte, 512), 0)
	wantError(t, err, net.ErrClosed, false)
	wantError(t, disk.Sync(), net.ErrClosed, false)
	_, err = client.Disks(t.Context())
	wantError(t, err, net.ErrClosed, false)
}

func TestIOFailsAtTheLimitAndWorksAgain(t *testing.T) {
	a := newArray(t)
	p := a.serve()
	logger, resumed := watchLog("I/O resumes")
	disk := disksOf(t, open(t, srpinit.Config{Logger: logger, Tunables: []string{"recovery.limit=1ms"}}, p.name))[0]
	p.stop()
	_, err := disk.ReadAt(make([]byte, 512), 0)
	check.That(t, check.ErrorAs[*srpinit.Error](t, err).Retryable(), "an outage is not retryable: %v", err)
	a.serveAt(p.addr, target.Config{})
	<-resumed
	a.wantWrite(t, disk)
}

func TestSwappedDiskGetsANewValue(t *testing.T) {
	a := newArray(t)
	p := a.serve()
	client := open(t, srpinit.Config{}, p.name)
	old := disksOf(t, client)[0]
	p.stop()
	other := newArray(t)
	other.guid = a.guid
	other.serveAt(p.addr, target.Config{})
	_, err := old.WriteAt(make([]byte, 512), 0)
	wantError(t, err, session.ErrChanged, false)
	other.wantWrite(t, disksOf(t, client)[0])
	check.Equal(t, old.WWID(), a.disks[0].WWID())
}

func TestShrunkDiskGetsANewValue(t *testing.T) {
	a := newArray(t)
	p := a.serve()
	client := open(t, srpinit.Config{}, p.name)
	old := disksOf(t, client)[0]
	p.stop()
	check.NoError(t, os.Truncate(a.files[0], diskSize/2))
	smaller, err := target.OpenDisk(a.files[0], target.DiskOptions{BlockSize: 512})
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, smaller.Close()) })
	a.disks[0] = smaller
	a.serveAt(p.addr, target.Config{})

	disk := disksOf(t, client)[0]
	check.Equal(t, disk.WWID(), old.WWID())
	check.Equal(t, disk.Size(), diskSize/2)
	a.wantWrite(t, disk)
}

func TestSecondOpenDoesNotEvict(t *testing.T) {
	a := newArray(t)
	p, logins := a.serveCounting()
	first := open(t, srpinit.Config{}, p.name)
	_, err := srpinit.Open(t.Context(), []string{p.name}, srpinit.Config{})
	wantError(t, err, srpinit.ErrInUse, false)
	check.That(t, !errors.Is(err, srpinit.ErrPartial), "it is also partial")
	a.wantWrite(t, disksOf(t, first)[0])
	check.Equal(t, logins.Load(), 1)

	check.NoError(t, first.Close())
	open(t, srpinit.Config{}, p.name)
}

func TestClientsShareALocalAddress(t *testing.T) {
	cfg := tuned("via=" + freeAddr(t).String())
	first := open(t, cfg, newArray(t).serve().name)
	a := newArray(t)
	second := open(t, cfg, a.serve().name)
	check.NoError(t, first.Close())
	a.wantWrite(t, disksOf(t, second)[0])
}

func TestEnvironmentIsNotRead(t *testing.T) {
	t.Setenv("SRPINIT_TIMEOUT", "nonsense")
	t.Setenv("SRPINIT_CONFIG", "/nonexistent")
	open(t, srpinit.Config{}, newArray(t).serve().name)
}
