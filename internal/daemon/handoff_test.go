package daemon

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// holdReads returns a target's configuration that never answers a READ, and a channel that has each such READ.
func holdReads() (target.Config, <-chan struct{}) {
	const srpCmd, cdbOffset, read10, read16 = 0x02, 32, 0x28, 0x88
	held := make(chan struct{}, 64)
	intercept := func(_ *target.Channel, iu []byte) bool {
		isRead := iu[0] == srpCmd && (iu[cdbOffset] == read10 || iu[cdbOffset] == read16)
		if isRead {
			held <- struct{}{}
		}
		return isRead
	}
	return target.Config{Intercept: intercept}, held
}

// A client that loses its connection can repeat the request. One that gets EIO passes the error on.
func TestAStoppingDaemonFailsNoRequest(t *testing.T) {
	h := newHarness(t)
	cfg, held := holdReads()
	var clients []nbdClient
	for range 2 { // sessions on one socket
		for _, disk := range h.login(h.newArray(2, cfg).address).Disks {
			client := h.connect(disk)
			client.request(nbdRead, 512)
			<-held
			clients = append(clients, client)
		}
	}
	h.stop()
	for _, client := range clients {
		client.wantNoReply()
	}
	check.That(t, !strings.Contains(h.log.String(), "I/O failed"), "the log has\n%s", h.log)
}

func TestAForcedLogoutDisconnectsOnlyItsOwnClients(t *testing.T) {
	h := newHarness(t)
	leaving := h.login(h.newArray(1, target.Config{}).address)
	staying := h.login(h.newArray(1, target.Config{}).address)
	ofLeaving, ofStaying := h.connect(leaving.Disks[0]), h.connect(staying.Disks[0])
	ofLeaving.read(512)

	check.NoError(t, h.client.Logout(h.context(), leaving.Name, true))
	ofLeaving.wantNoReply()
	ofStaying.read(512)
}
