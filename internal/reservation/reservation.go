// Package reservation handles a disk's persistent reservation over all of this host's paths to it.
//
// A registration belongs to one path, and a cluster fences a host by removing all registrations with its key.
// So to register one more path can undo a fencing, and SCSI has no command that does it only if the key is still there.
// [Store.Admit] and [Store.Run] therefore check before and after, and take the registration back if in doubt.
// They store that doubt first, so that a successor of a killed process does the same.
package reservation

import (
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Disk is one logical unit as this host reaches it.
type Disk struct {
	WWID string
	// Paths returns all its paths as they are now, also those that are down.
	Paths func() []Path
}

// Path is one way to a disk.
type Path struct {
	// Name is the session's, such as srp0 or host3.
	Name string
	// Unit names the two port IDs and the LUN, and Address the two ports. Both are the same at each login.
	Unit, Address string
	// Up says that it is logged in and leads to the disk. InUse says that it may be carrying writes.
	Up, InUse bool
	// Send makes one attempt at a command, which sends out or else receives up to the CDB's allocation length.
	// After an error the command may have run, or may still run, unless that is [ErrNotSent].
	Send func(ctx context.Context, cdb scsi.CDB, out []byte) (Reply, error)
	// EvictOlder may make the path log in again, in a way that closes the older channels of its nexus. It may be nil.
	EvictOlder func()
}

// UnitOf returns a [Path.Unit].
func UnitOf(initiator string, controller, extension, lun uint64) string {
	return fmt.Sprintf("%s/%016x%016x/%d", initiator, extension, controller, lun)
}

// ID tells a path from the disk's others.
func (p Path) ID() string { return p.Unit + "@" + p.Address }

func (p Path) evictOlder() {
	if p.EvictOlder != nil {
		p.EvictOlder()
	}
}

func (p Path) String() string { return fmt.Sprintf("%s (%s)", p.Name, p.Address) }

// Reply is the target's answer to a command.
type Reply struct {
	Status scsi.Status
	Sense  scsi.Sense
	Data   []byte
}

// ErrNotSent says that a command has not left this host, because its path is down.
var ErrNotSent = errors.New("the path is down")

// Action is what a [Request] asks for.
type Action string

// The actions.
const (
	Show       Action = "show"
	Register   Action = "register"
	Unregister Action = "unregister"
	Reserve    Action = "reserve"
	Release    Action = "release"
	Preempt    Action = "preempt"
	Clear      Action = "clear"
)

// Request is an operator's command.
type Request struct {
	Action Action
	// Key is this host's. Zero stands for the one that it has registered.
	Key scsi.ReservationKey
	// Victim is the key to preempt. Abort also ends the commands that its paths are running.
	Victim scsi.ReservationKey
	Abort  bool
	// Type is that to reserve or preempt with. Zero stands for the present one, or else [DefaultType].
	Type scsi.ReservationType
	// Persist has the target keep all registrations through a power loss. Force registers a host that has been fenced.
	Persist, Force bool
}

// DefaultType lets all hosts read, and every registered path write.
const DefaultType = scsi.WriteExclusiveRegistrantsOnly

// Run carries a request out, and returns the disk's status after it.
func (s Store) Run(ctx context.Context, d Disk, r Request) (Status, error) {
	if r.Action == Show {
		o, err := s.look(d)
		if err != nil {
			return Status{}, err
		}
		return o.status(ctx)
	}
	run, known := actions[r.Action]
	if !known {
		return Status{}, errcode.Wrap(errcode.BadInput, fmt.Errorf("there is no action %.64q", r.Action), "")
	}
	o, unlock, err := s.begin(ctx, d)
	if err != nil {
		return Status{}, err
	}
	defer unlock()
	o.byOperator, o.persist = true, r.Persist
	if err := run(o, ctx, r); err != nil {
		return Status{}, err
	}
	status, err := o.status(ctx)
	if err != nil {
		return Status{}, fmt.Errorf("%s has worked, but its result cannot be read: %w", r.Action, err)
	}
	return status, nil
}

var actions = map[Action]func(*operation, context.Context, Request) error{
	Register: (*operation).register, Unregister: (*operation).unregister, Reserve: (*operation).reserve,
	Release: (*operation).release, Preempt: (*operation).preempt, Clear: (*operation).clear,
}

// operation is one request or one admission.
type operation struct {
	paths []Path
	// state is empty unless this host has registered.
	state
	file *stateFile
	// byOperator says that a person or a cluster has asked for it.
	byOperator bool
	// persist is the APTPL flag for registrations. It is final once askedPersist is set.
	persist, askedPersist bool
}
