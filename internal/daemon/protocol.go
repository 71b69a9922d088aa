// Package daemon is the resident service, which keeps srpinit's own sessions and their disks, and its client.
package daemon

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/ioc"
)

// protocolVersion rises when a request or a response changes its meaning.
const protocolVersion = 1

// maxMessage is our choice: it holds thousands of targets.
const maxMessage = 16 << 20

// Dir is where a service keeps its socket, lock, log and state.
type Dir string

func (d Dir) socket() string   { return filepath.Join(string(d), "control.sock") }
func (d Dir) lock() string     { return filepath.Join(string(d), "daemon.lock") }
func (d Dir) log() string      { return filepath.Join(string(d), "daemon.log") }
func (d Dir) sessions() string { return filepath.Join(string(d), "sessions") }

// DirFor returns the directory of this user's service on the machine at root. It is empty if there can be none.
func DirFor(cfg config.Config, root string) Dir {
	switch runtime := os.Getenv("XDG_RUNTIME_DIR"); {
	case cfg.Service.RunDir != "":
		return Dir(cfg.Service.RunDir)
	case os.Geteuid() == 0 || root != "/":
		return Dir(filepath.Join(root, "run/srpinit"))
	case runtime != "":
		return Dir(filepath.Join(runtime, "srpinit"))
	}
	return ""
}

type operation string

const (
	opAttach   operation = "attach"
	opAttached operation = "attached"
	opDiscover operation = "discover"
	opPlan     operation = "plan"
	opProbe    operation = "probe"
	opSettle   operation = "settle"
	opLogout   operation = "logout"
	opRescan   operation = "rescan"
)

// usesNetwork reports whether an operation's addresses mean something only in the client's network namespace.
func (o operation) usesNetwork() bool {
	return o == opAttach || o == opDiscover || o == opPlan || o == opProbe
}

// request is the one JSON value that a client sends. Closing the connection cancels it.
type request struct {
	Version   int
	Operation operation
	// Settings is the client's tunables, and Timeout what is left of its deadline.
	Settings []string
	Timeout  time.Duration
	Network  string

	Targets []config.Target `json:",omitempty"`
	Options attach.Options  `json:",omitzero"`
	Wish    attach.Wish     `json:",omitzero"`
	Probed  attach.Path     `json:",omitzero"`
	Hosts   []string        `json:",omitempty"`
	Path    string          `json:",omitempty"`
	Force   bool            `json:",omitempty"`
	Unused  []string        `json:",omitempty"`
}

// response is the one that it gets.
type response struct {
	Attachments []attach.Attachment
	Units       []unit
	Plan        *plan  `json:",omitempty"`
	Probe       *probe `json:",omitempty"`
	Failures    []failure
	// Log is the events of the request, for the client to print.
	Log []json.RawMessage
}

type unit struct {
	Controllers []ioc.Controller
	Peer        netip.Addr
	Failures    []failure
}

type plan struct {
	Services []*attach.Service
	Failures []failure
}

type probe struct {
	attach.Probe
	Failures []failure
}

// network names this process's network namespace.
func network() string {
	name, _ := os.Readlink("/proc/self/ns/net") // without /proc, all are alike
	return name
}
