package target

import (
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// Channel is one initiator's session.
type Channel struct {
	*connection.Conn
	// Login is the request as it was granted.
	Login srp.LoginReq

	t         *Target
	disks     []*Disk
	admission admission
}

func (ch *Channel) receive(iu []byte) {
	if intercept := ch.t.cfg.Intercept; intercept == nil || !intercept(ch, iu) {
		ch.Execute(iu)
	}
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
		ch.send((&srp.Rsp{Tag: tag, Credits: 1, HasCode: true, Code: srp.ResponseUnsupported}).Append(nil))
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
