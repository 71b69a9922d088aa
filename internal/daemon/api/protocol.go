// Package api defines the daemon's control messages and session records. It has no logic.
//
// Other releases read and write both, so every field has a JSON tag that never changes, and a new field is optional.
// The types of the public packages need no tags here, as their field names are released too.
// Package convert translates between these types and the ones that srpinit works with.
package api

import (
	"encoding/json"
	"net/netip"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
)

// ProtocolVersion rises when a request or a response changes its meaning.
const ProtocolVersion = 1

// MaxMessage is the most bytes in a request or a response. It is our choice, and holds thousands of targets.
const MaxMessage = 16 << 20

// Operation is what a request asks for.
type Operation string

// The operations. A client may repeat any of them, but for the changes of [OpReservation].
const (
	// OpAttach logs in to Targets, with Options and AttachOptions.
	OpAttach Operation = "attach"
	// OpAttached lists the sessions. With Check, it first asks their targets briefly. The first release ignores Check.
	OpAttached Operation = "attached"
	// OpDiscover asks Hosts for their SRP services.
	OpDiscover Operation = "discover"
	// OpPlan resolves Targets to paths, with Options, and does not log in.
	OpPlan Operation = "plan"
	// OpProbe logs in on the path Probed, lists the LUNs and logs out.
	OpProbe Operation = "probe"
	// OpSettle waits a little for the session Name to get a path, and checks its disks.
	OpSettle Operation = "settle"
	// OpLogout ends the session Name. Without Force it flushes first, and refuses if that would lose data.
	OpLogout Operation = "logout"
	// OpRescan updates the disks of the session Name. It removes a block device only if that is among Unused.
	OpRescan Operation = "rescan"

	// The first release has none of the following. Each removes a block device only if that is among Unused.

	// OpRetire removes LUNs from the session Name until a login names them. With Force, it needs no Unused.
	OpRetire Operation = "retire"
	// OpLimit makes the session Name want only LUNs, and removes its other disks.
	OpLimit Operation = "limit"
	// OpPrune removes those of LUNs that the target of the session Name no longer has.
	OpPrune Operation = "prune"
	// OpForget makes the session Name stop awaiting the address Port.
	OpForget Operation = "forget"
	// OpRecall makes the session Name ask the address Port at once, if it awaits that.
	OpRecall Operation = "recall"
)

// Request is the one JSON value that a client sends on a connection. Closing the connection cancels it.
type Request struct {
	Version   int       `json:"Version"`
	Operation Operation `json:"Operation"`
	// Settings is the client's tunables, each as KEY=VALUE.
	Settings []string `json:"Settings"`
	// Timeout is what is left of the client's deadline, or zero if it has none.
	Timeout time.Duration `json:"Timeout"`
	// Network names the client's network namespace.
	Network string `json:"Network"`

	Targets       []config.Target `json:"Targets,omitempty"`
	Options       Options         `json:"Options,omitzero"`
	AttachOptions AttachOptions   `json:"Wish,omitzero"`
	Probed        Path            `json:"Probed,omitzero"`
	Hosts         []string        `json:"Hosts,omitempty"`
	Name          string          `json:"Path,omitempty"`
	Force         bool            `json:"Force,omitempty"`
	Unused        []string        `json:"Unused,omitempty"`
	Port          string          `json:"Port,omitempty"`
	LUNs          []uint64        `json:"LUNs,omitempty"`
	Check         bool            `json:"Check,omitempty"`
	// NoProbes leaves the trial logins out of a Check.
	NoProbes bool `json:"NoProbes,omitempty"`

	Reservation *ReservationRequest `json:"Reservation,omitempty"`
}

// Response is the one JSON value that the daemon sends back. It may have both results and failures.
type Response struct {
	Attachments []Attachment `json:"Attachments"`
	Units       []Unit       `json:"Units"`
	Plan        *Plan        `json:"Plan,omitempty"`
	Probe       *Probe       `json:"Probe,omitempty"`
	Failures    []Failure    `json:"Failures"`
	// Log is the request's events in zerolog's JSON, for the client to print.
	Log []json.RawMessage `json:"Log"`
	// Verbs says that the daemon has verbs, or is a root's and explains their lack itself. Earlier releases omit it.
	Verbs bool `json:"Verbs,omitempty"`

	Reservation *ReservationStatus `json:"Reservation,omitempty"`
}

// Unit is what discovery has found at one host.
type Unit struct {
	Controllers []ioc.Controller `json:"Controllers"`
	Peer        netip.Addr       `json:"Peer"`
	Failures    []Failure        `json:"Failures"`
}

// Plan is what a login would attach.
type Plan struct {
	Nexuses  []*Nexus  `json:"Services"`
	Failures []Failure `json:"Failures"`
}

// Probe is what a trial login has found.
type Probe struct {
	// QueueDepth is zero unless the login worked.
	QueueDepth int `json:"QueueDepth"`
	// FullSize says that a full-size packet has arrived in each direction. The first release does not send it.
	FullSize bool `json:"FullSize,omitempty"`
	// Windows says that the channel was on an adapter, and had memory windows.
	Windows bool `json:"Windows,omitempty"`
	// Disks and Others are the numbers of the logical units.
	Disks  []uint64 `json:"Disks"`
	Others []uint64 `json:"Others"`
	// Failed names the step of doctor that Failures belongs to.
	Failed   string    `json:"Failed"`
	Failures []Failure `json:"Failures"`
}

// Failure is an error on its way to a client.
type Failure struct {
	Message string `json:"Text"`
	Hint    string `json:"Next"`
	// Code is an errcode.Code, or the negative of an errcode.Skip.
	Code      int  `json:"Kind"`
	Retryable bool `json:"Passing"`

	// The rest is what errors.Is and errors.As find in the error. The first release does not send it.
	Causes      []string                `json:"Causes,omitempty"`
	LoginReject *login.RejectError      `json:"LoginReject,omitempty"`
	CMReject    *connection.RejectError `json:"CMReject,omitempty"`
}
