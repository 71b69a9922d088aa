package sa

import (
	"context"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// Trap is the number of a generic trap.
type Trap = ib.Trap

// The traps that tell of ports: 64, 65 and 144.
const (
	TrapInService    Trap = ib.TrapInService
	TrapOutOfService Trap = ib.TrapOutOfService
	TrapCapabilities Trap = ib.TrapCapabilities
)

// Notice is a reported trap.
type Notice struct {
	Trap Trap
	// GID is the port of traps 64 and 65.
	GID mad.GID
	// LID is the port of trap 144, and Capabilities its new mask.
	LID          mad.LID
	Capabilities Capabilities
}

// Subscribe asks for Reports of a trap from any port. It may be repeated, and must be when the SM has changed.
func (c *Client) Subscribe(ctx context.Context, trap Trap) error {
	return c.inform(ctx, ib.InformInfo{Trap: trap, Subscribe: true})
}

// Unsubscribe ends a subscription, for every program that uses the port's queue pair 1.
func (c *Client) Unsubscribe(ctx context.Context, trap Trap) error {
	return c.inform(ctx, ib.InformInfo{Trap: trap})
}

func (c *Client) inform(ctx context.Context, info ib.InformInfo) error {
	_, err := c.do(ctx, ib.MethodSet, query{attribute: ib.AttrInformInfo, record: info.Append(nil)})
	return err
}

// HandleReports answers every Report that mads receives, and passes it to handle, which
// must not block. One whose answer is lost comes again. A nil handle ends this.
func HandleReports(mads *mad.Engine, handle func(Notice)) {
	if handle == nil {
		mads.Handle(ib.ClassSA, ib.MethodReport, nil)
		return
	}
	mads.Handle(ib.ClassSA, ib.MethodReport, func(from mad.Addr, m mad.Message) {
		answer := m.Response(0, nil)
		answer.Method = ib.MethodReport | ib.MethodResponse
		_ = mads.Send(from, answer) // the SA repeats a Report that is not answered
		var n ib.Notice
		if m.Attribute == ib.AttrNotice && n.Parse(m.Data[ib.SAHeaderLen:]) == nil {
			handle(Notice(n))
		}
	})
}
