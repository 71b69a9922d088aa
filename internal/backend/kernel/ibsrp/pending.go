package ibsrp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/jsonfile"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// pending is the record of a session that the kernel is about to make. A port has one at most, under its lock.
// Whenever srpinit dies, the session is thus known to be ours, and the next holder of the lock finishes it.
type pending struct {
	record
	Awaits awaited `json:"awaits"`
}

// awaited describes a session that is not there yet.
type awaited struct {
	IOCGUID mad.GUID      `json:"ioc_guid,string"`
	IDExt   ioc.Extension `json:"id_ext,string"`
	// DGID is all zeros over RDMA CM.
	DGID string `json:"dgid"`
	// Before is the inodes of the sessions that fitted already.
	Before []uint64 `json:"before"`
}

func (a awaited) matches(s Session) bool {
	return s.IOCGUID == a.IOCGUID && s.IDExt == a.IDExt && s.DGID.String() == a.DGID && !slices.Contains(a.Before, s.inode)
}

const pendingSuffix = ".pending"

func (d Driver) pendingPath(p Port) string {
	return filepath.Join(d.runDir(), p.String()+pendingSuffix)
}

func (d Driver) savePending(r Request, before []Session) error {
	s := r.session()
	s.adopt(r)
	p := pending{Awaits: awaited{IOCGUID: s.IOCGUID, IDExt: s.IDExt, DGID: s.DGID.String()}}
	for _, old := range before {
		p.Awaits.Before = append(p.Awaits.Before, old.inode)
	}
	p.record = record{
		Version: recordVersion, Dest: r.Dest, Ext: r.Identity.Extension(r.Target), Initiator: s.Initiator, Target: s.Target,
		ReadOnly: r.ReadOnly, LUNs: slices.Compact(slices.Sorted(slices.Values(r.LUNs))), Timers: r.Timers,
		Source: r.Source, LID: r.Target.Addr.LID, Discovered: r.Discovered, MessageSize: r.Options[sizeKey],
		Pinged:  r.Pinged,
		Applied: new(d.unstatedTimers()), Options: r.Options,
	}
	if err := jsonfile.Write(d.pendingPath(r.Port), &p); err != nil {
		return fmt.Errorf("record the session before the login: %w", err)
	}
	return nil
}

// dropPending forgets a login that has made no session.
func (d Driver) dropPending(p Port) { _ = os.Remove(d.pendingPath(p)) } // there need not be one

// pendingRecord returns the record of the unfinished login of ours that has made s, or nil.
func (d Driver) pendingRecord(s Session) *record {
	var p pending
	b, err := os.ReadFile(d.pendingPath(s.Port))
	if err != nil || json.Unmarshal(b, &p) != nil || !p.Awaits.matches(s) {
		return nil
	}
	return &p.record
}

// finishTime bounds what follows a write to add_target, whatever the login's deadline. It is our choice.
const finishTime = 30 * time.Second

// FinishLogin gives the session of a port's last login its LUNs, its protection and its timers, unless that is done.
// It returns that session, if there was one. The caller holds the port's lock.
func (d Driver) FinishLogin(ctx context.Context, port Port) (Session, error) {
	if !sysfs.At(d.pendingPath(port)).Has("") {
		return Session{}, nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), finishTime)
	defer cancel()
	made, err := d.sessions(func(s Session) bool { return s.Port == port && d.pendingRecord(s) != nil })
	if err != nil {
		return Session{}, err
	}
	if len(made) == 0 {
		d.dropPending(port)
		return Session{}, nil
	}
	s := made[0]
	err = d.dropUnwanted(ctx, s, s.LUNs())
	if s.ReadOnly() {
		disks, late := d.AwaitDisks(ctx, s)
		err = errors.Join(err, late, d.Protect(s, disks))
	}
	d.removeOldRecords()
	if failure := os.Rename(d.pendingPath(port), d.recordPath(s)); failure != nil { // unlike a write, it needs no space
		return s, errors.Join(err, failure)
	}
	s.pending = false
	return s, errors.Join(err, d.tune(ctx, func(other Session) bool { return other.inode == s.inode }))
}

// removeOldRecords removes the records and notes of the hosts that the kernel or another program has removed.
func (d Driver) removeOldRecords() {
	for _, name := range sysfs.At(d.runDir()).List("", "host*.*.*") {
		parts := strings.Split(name, ".")
		inode, err := strconv.ParseUint(parts[1], 10, 64)
		if err == nil && !d.exists(Session{Name: parts[0], inode: inode}) {
			_ = os.Remove(filepath.Join(d.runDir(), name)) // left behind, it would match no host
		}
	}
}

// AwaitLogins waits for the logins that are under way, also those of a process that has died, and finishes them.
func (d Driver) AwaitLogins(ctx context.Context) (err error) {
	for _, name := range sysfs.At(d.runDir()).List("", "*:*"+pendingSuffix) {
		name = strings.TrimSuffix(name, pendingSuffix)
		colon := strings.LastIndex(name, ":")
		number, _ := strconv.Atoi(name[colon+1:]) // savePending has written it
		err = errors.Join(err, d.AwaitLogin(ctx, Port{name[:colon], number}))
	}
	return err
}

// AwaitLogin waits for the login that is under way on a port, and finishes it.
func (d Driver) AwaitLogin(ctx context.Context, port Port) error {
	lock, err := d.lock(ctx, port.String())
	if err != nil {
		return err
	}
	defer lock.Close()
	_, err = d.FinishLogin(ctx, port)
	return err
}
