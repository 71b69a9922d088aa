// Package sa asks a subnet's administrator, which is part of its subnet manager, about ports and paths.
package sa

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// ErrNoRecords says that nothing matches a query for one record.
var ErrNoRecords = errors.New("the subnet manager has no such record")

// Config limits the load that a node puts on the subnet manager. A zero field takes its default.
type Config struct {
	// Outstanding is how many requests an engine has at the SA at once (16). The rest queue.
	Outstanding int
	// Timeout is how long a request may go unanswered, with its time in the queue (10 s).
	Timeout time.Duration
}

// Client asks one SA. It holds nothing that needs closing, and is safe for concurrent use.
type Client struct {
	mads *mad.Engine
	addr mad.Addr
}

// New returns a client of the SA at addr. All clients of an engine share one queue.
func New(mads *mad.Engine, addr mad.Addr, cfg Config) *Client {
	mads.Limit(ib.ClassSA, mad.Limits{
		Outstanding: cmp.Or(cfg.Outstanding, defaults.SAOutstanding), Timeout: cmp.Or(cfg.Timeout, defaults.SATimeout),
	})
	return &Client{mads, addr}
}

// query is a request without its method.
type query struct {
	attribute mad.Attribute
	modifier  uint32
	mask      ib.ComponentMask
	record    []byte
}

// do returns the reply's Data.
func (c *Client) do(ctx context.Context, method mad.Method, q query) ([]byte, error) {
	result, err := c.mads.Do(ctx, c.addr, mad.Message{
		Class: ib.ClassSA, Version: ib.VersionSA, Method: method, Attribute: q.attribute, Modifier: q.modifier,
		Data: append((&ib.SAHeader{Mask: q.mask}).Append(nil), q.record...),
	})
	if hasStatus(err, ib.StatusNoRecords) {
		return nil, ErrNoRecords
	}
	return result.Reply.Data, err
}

func hasStatus(err error, status mad.Status) bool {
	s, ok := errors.AsType[*mad.StatusError](err)
	return ok && s.Status == status
}

// get parses the one record that matches q.
// It ignores the reply's AttributeOffset, which some SAs leave wrong outside a table.
func (c *Client) get(ctx context.Context, q query, parse func([]byte) error) error {
	data, err := c.do(ctx, ib.MethodGet, q)
	if err != nil {
		return err
	}
	return parse(data[ib.SAHeaderLen:])
}

type parser[Wire any] interface {
	*Wire
	Parse([]byte) error
}

// table returns the records that match q, each passed through convert.
func table[Record, Wire any, P parser[Wire]](
	ctx context.Context, c *Client, q query, convert func(Wire) Record,
) (records []Record, err error) {
	data, err := c.do(ctx, ib.MethodGetTable, q)
	if errors.Is(err, ErrNoRecords) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	var h ib.SAHeader
	if err := h.Parse(data); err != nil {
		return nil, err
	}
	if h.Stride == 0 {
		return nil, nil
	}
	for b := range slices.Chunk(data[ib.SAHeaderLen:], h.Stride) {
		if len(b) <= h.Stride-8 { // padding; a last record may lack only its alignment
			break
		}
		var w Wire
		if err := P(&w).Parse(b); err != nil {
			return nil, err
		}
		records = append(records, convert(w))
	}
	return records, nil
}
