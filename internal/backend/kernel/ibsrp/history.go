package ibsrp

import (
	"strconv"
	"strings"
	"time"

	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/login"
)

// History is what the kernel's log says of the sessions and disks, as far back as it goes.
type History struct {
	// Sessions is by the SCSI host's name.
	Sessions map[string]Events
	// Errors counts the failed requests of each device, such as /dev/sdb. The kernel leaves out most of a burst.
	Errors map[string]uint64
}

// Events is the history of one session.
type Events struct {
	Reconnects uint64
	// Lost is when the present outage began, and Disturbed when a command last timed out or a reconnect worked.
	Lost, Disturbed time.Time

	// failed is the messages of the last reconnect that has failed in this outage, and since is those after it.
	failed, since string
	// unseen is how many reconnects had failed before Lost, if the log has lost the beginning.
	unseen uint64
}

var (
	hostLine     = lazyregexp.New(`^scsi (host\d+): +(?:ib_srp: )?(.*)`)
	lossLine     = lazyregexp.New(`^failed .* status |^DREQ received|^received DREQ`)
	attemptLine  = lazyregexp.New(`^reconnect attempt (\d+) failed`)
	ioErrorLine  = lazyregexp.New(` error, dev (sd[a-z]+), sector `)
	attachedLine = lazyregexp.New(`\[(sd[a-z]+)\] Attached SCSI`)
)

// History reads the kernel's whole log.
func (d Driver) History() History {
	h := History{Sessions: make(map[string]Events), Errors: make(map[string]uint64)}
	for _, line := range d.Messages() {
		if m := hostLine.FindStringSubmatch(line.Text); m != nil {
			h.Sessions[m[1]] = h.Sessions[m[1]].after(line.Time, m[2])
		} else if m := ioErrorLine.FindStringSubmatch(line.Text); m != nil {
			h.Errors["/dev/"+m[1]]++
		} else if m := attachedLine.FindStringSubmatch(line.Text); m != nil { // the name has passed to a new disk
			delete(h.Errors, "/dev/"+m[1])
		}
	}
	return h
}

func (e Events) after(at time.Time, text string) Events {
	attempt := attemptLine.FindStringSubmatch(text)
	switch {
	case strings.HasPrefix(text, "new target"):
		return Events{}
	case text == "reconnect succeeded":
		return Events{Reconnects: e.Reconnects + 1, Disturbed: at}
	case text == "SRP abort called":
		e.Disturbed = at
	case lossLine.MatchString(text) && e.Lost.IsZero():
		e.Lost = at
	case attempt != nil:
		if e.Lost.IsZero() {
			e.Lost = at
			e.unseen, _ = strconv.ParseUint(attempt[1], 10, 16) // it is the largest after an overflow
		}
		e.failed, e.since = e.since+text, ""
	case !e.Lost.IsZero() || strings.Contains(text, "REJ"):
		e.since += text + "\n"
	}
	return e
}

// LostAt returns when a session lost its connection. Where the log does not tell,
// it goes back one pause for each reconnect that has failed, which gives the latest time that is possible.
func (d Driver) LostAt(s Session, e Events) time.Time {
	if e.Lost.IsZero() {
		e.Lost, e.unseen = time.Now(), s.Retries
	}
	timers, _ := d.Timers(s) // without them there is no estimate
	return e.Lost.Add(-time.Duration(e.unseen) * time.Duration(max(timers.ReconnectDelay, 0)) * time.Second)
}

// WhyLost says what keeps a lost session from its target.
func (e Events) WhyLost(s Session) string {
	switch {
	case strings.Contains(e.failed, "Path record query failed"):
		return "the subnet manager gives no path to the target, or does not answer"
	case strings.HasSuffix(e.failed, "(-111)"): // ECONNREFUSED
		return "the target refuses the TCP connection of each reconnect"
	case strings.Contains(e.failed, "REJ") || strings.HasSuffix(e.failed, "(-104)"): // ECONNRESET
		var unknown login.PortID // as that of another program's session is
		refusal := rejection(portID(s.Initiator), portID(s.Target), e.failed).Error()
		return "the target refuses each reconnect: " + strings.Replace(refusal, " of initiator "+unknown.String(), "", 1)
	case e.failed != "":
		return "the target does not answer the reconnects"
	case s.Retries > 0:
		return "the reconnects fail, and only the kernel's log says why"
	}
	return "the connection has been lost, and the kernel is reconnecting"
}

// portID returns zero for an ID that is not known.
func portID(text string) login.PortID {
	id, _ := hexid.GID(text) // both have 16 bytes
	return login.PortID(id)
}
