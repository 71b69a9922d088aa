package target

import (
	"sync/atomic"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// Channel is one connection of an initiator that has logged in.
type Channel struct {
	*connection.Conn
	// Login is the request as it was granted.
	Login srp.LoginReq

	t          *Target
	disks      []*Disk
	port       port
	attentions []*attentions // by LUN
	owed       atomic.Int32  // the credits of aborted tasks, which the next task management response returns
	admission  admission
	// arrival orders logins by their requests. Their handshakes may end in another order.
	arrival uint64
}

// PortGroup returns the [Service.PortGroup] of the channel's port.
func (ch *Channel) PortGroup() uint16 { return ch.port.group }

// disk returns the disk behind a LUN, or nil.
func (ch *Channel) disk(lun scsi.LUN) *Disk {
	if n := lun.Number(); n < uint64(len(ch.disks)) && ch.disks[n].mappedToLUNs() {
		return ch.disks[n]
	}
	return nil
}

// useDisks makes the channel's tasks visible to ordering and resets, until it has closed and they have ended.
func (ch *Channel) useDisks() (leave func()) {
	ch.attentions = make([]*attentions, len(ch.disks))
	var disks []*Disk
	for n, d := range ch.disks {
		if d != nil {
			ch.attentions[n] = d.newAttentions(ch)
			disks = append(disks, d)
		}
	}
	for _, d := range disks { // only now, as others then read ch.attentions
		d.users.add(ch)
	}
	return func() {
		afterTasks([]*Channel{ch}, func(*task) bool { return true }, func() {
			for _, d := range disks {
				d.users.remove(ch)
			}
		})
	}
}

func (ch *Channel) receive(iu []byte) {
	if intercept := ch.t.cfg.Intercept; intercept != nil {
		taken := intercept(ch, iu)
		if taken {
			return
		}
	}
	ch.Execute(iu)
}

// Execute acts on an IU, and does not keep it.
func (ch *Channel) Execute(iu []byte) {
	kind, tag, err := srp.Peek(iu)
	switch {
	case err != nil || len(iu) > int(ch.Login.MaxIULen) || kind == srp.TypeILogout:
		ch.logout(srp.LogoutInvalidIU)
	case kind == srp.TypeCmd:
		newTask(ch).start(tag, iu)
	case kind == srp.TypeTskMgmt:
		ch.manageTasks(tag, iu)
	case kind != srp.TypeCredRsp && kind != srp.TypeAERRsp:
		ch.logout(srp.LogoutInvalidIU)
	}
}

func (ch *Channel) send(iu []byte) {
	if err := ch.Send(iu, nil); err != nil {
		ch.Abort(err)
	}
}

// logout says why the channel ends, if that can be sent at once, and ends it.
func (ch *Channel) logout(reason srp.LogoutReason) {
	ch.send((&srp.TLogout{Reason: reason}).Append(nil))
	ch.Abort(logoutError(reason))
}

type logoutError srp.LogoutReason

func (e logoutError) Error() string { return "logout " + srp.LogoutReason(e).String() }
