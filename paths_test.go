package srpinit_test

import (
	"bytes"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

func TestTwoControllersAreJoinedOnlyOnRequest(t *testing.T) {
	a := newArray(t)
	first := a.serve()
	a.guid++
	second := a.serve()
	log, warned := watchLog("behind two IOC GUIDs")
	apart := open(t, srpinit.Config{Logger: log}, first.name, second.name)
	check.Equal(t, len(disksOf(t, apart)), 4)
	<-warned
	check.NoError(t, apart.Close())

	disks := disksOf(t, open(t, srpinit.Config{Join: true}, first.name, second.name))
	check.Equal(t, len(disks), 2)
	first.stop()
	a.wantWrite(t, disks[1])
}

func TestTargetThatWasSilentBecomesAPath(t *testing.T) {
	a := newArray(t)
	first, late := a.serve(), freeAddr(t)
	client, err := srpinit.Open(t.Context(), []string{first.name, late.String() + ":5555"}, tuned("mad.attempts=4"))
	check.NoError(t, err)
	defer client.Close()
	disks, err := client.Disks(t.Context())
	check.ErrorIs(t, err, srpinit.ErrPartial)

	first.stop()
	a.serveAt(late, target.Config{})
	a.wantWrite(t, disks[0])
	for deadline := time.Now().Add(time.Minute); err != nil; {
		check.That(t, time.Now().Before(deadline), "Disks still reports: %v", err)
		_, err = client.Disks(t.Context())
	}
}

func TestDo(t *testing.T) {
	const vendorSpecific = 0xc7
	var losses atomic.Int64
	a := newArray(t)
	p := a.serveAt(freeAddr(t), target.Config{Intercept: func(ch *target.Channel, iu []byte) bool {
		var cmd srp.Cmd
		lose := cmd.Parse(iu) == nil && cmd.CDB.Opcode() == vendorSpecific && losses.Add(-1) >= 0
		if lose {
			ch.Abort(net.ErrClosed)
		}
		return lose
	}})
	disk := disksOf(t, open(t, tuned("recovery.packet_lifetime=1ms"), p.name))[0]

	data := make([]byte, 250)
	result, err := disk.Do(t.Context(), srpinit.Command{CDB: []byte{0x12, 1, 0x83, 0, 250, 0}, In: data})
	check.NoError(t, err)
	check.Equal(t, result.Status, 0)
	check.Equal(t, result.Residual, len(data)-scsi.VPDLen(data))

	unknown := srpinit.Command{CDB: []byte{vendorSpecific, 0, 0, 0, 0, 0}}
	losses.Store(1)
	_, err = disk.Do(t.Context(), unknown)
	wantError(t, err, srpinit.ErrUnknownOutcome, false)

	losses.Store(1)
	unknown.Idempotent = true
	result, err = disk.Do(t.Context(), unknown)
	check.NoError(t, err)
	var sense scsi.Sense
	check.NoError(t, sense.Parse(result.Sense))
	check.Equal(t, sense.Key, scsi.IllegalRequest)

	_, err = disk.Do(t.Context(), srpinit.Command{})
	check.That(t, errors.Is(err, srpinit.ErrInvalid), "a command without a CDB gives %v", err)
}

func TestWriteZeroes(t *testing.T) {
	a := newArray(t)
	disk := disksOf(t, open(t, srpinit.Config{}, a.serve().name))[0]
	check.Equal(t, disk.PhysicalBlockSize(), 512)
	want := bytes.Repeat([]byte{1}, 8192)
	_, err := disk.WriteAt(want, 0)
	check.NoError(t, err)
	check.NoError(t, disk.WriteZeroes(100, 5000))
	clear(want[100:5100])
	got := make([]byte, len(want))
	_, err = disk.ReadAt(got, 0)
	check.NoError(t, err)
	check.That(t, bytes.Equal(got, want), "other bytes than those asked for are zero")
}
