package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/doctor/identity"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/login"
)

type identityResult struct {
	Identities []identityJSON `json:"identities"`
	Failures   []failureJSON  `json:"failures"`
}

type identityJSON struct {
	Port        string    `json:"port"`
	Kernel      bool      `json:"kernel"`
	Address     string    `json:"address,omitempty"`
	IDExt       string    `json:"id_ext,omitempty"`
	InitiatorID string    `json:"initiator_id,omitempty"`
	OtherID     string    `json:"other_initiator_id,omitempty"`
	ACL         []aclJSON `json:"acl"`
	// further is the form of OtherID, where no target is named.
	further string
}

type aclJSON struct {
	Software string `json:"software"`
	Form     string `json:"form"`
	Name     string `json:"name"`
	Where    string `json:"where"`
}

func describeIdentities(ids []identity.Identity, failures []error) identityResult {
	r := identityResult{[]identityJSON{}, describeFailures(failures)}
	for _, id := range ids {
		described := identityJSON{Port: id.Port, Kernel: id.Kernel, Address: id.Address, ACL: []aclJSON{}}
		if id.Address != "" {
			described.IDExt = id.IDExt.String()
		}
		if id.Initiator != (login.PortID{}) {
			described.InitiatorID = id.Initiator.String()
		}
		if id.Varies && id.Address != "" {
			described.OtherID = id.Other.String()
		} else if id.Varies {
			described.further = strings.Replace(described.InitiatorID, strings.Repeat("0", 16), "<target port GUID>", 1)
		}
		for _, name := range id.Names {
			described.ACL = append(described.ACL, aclJSON(name))
		}
		r.Identities = append(r.Identities, described)
	}
	return r
}

func (r identityResult) writeText(w io.Writer) {
	for _, id := range r.Identities {
		heading, path := id.Port, "userspace"
		if id.Address != "" {
			heading += fmt.Sprintf(" to %s (id_ext %s)", id.Address, id.IDExt)
		}
		if id.Kernel {
			path = "kernel"
		}
		fmt.Fprintf(w, "%s, on the %s path:\n", wire.Printable(heading), path)
		for _, n := range id.ACL {
			fmt.Fprintf(w, "  %s\t%s\t%s, %s\n", n.Software, n.Name, n.Form, n.Where)
		}
		if id.further != "" {
			fmt.Fprintf(w, "  For a target's other ports, the port ID is 0x%s: name a TARGET.\n", id.further)
		}
		if id.InitiatorID == "" {
			fmt.Fprintln(w, "  The port ID depends on the target: name a TARGET.")
		}
		if !slices.ContainsFunc(id.ACL, func(n aclJSON) bool { return n.Software == "SCST" }) {
			fmt.Fprintln(w, "  Over RDMA CM, SCST's name depends on the target: name a TARGET.")
		}
	}
}

func (a *app) identityCommand() *cobra.Command {
	var f caseFlags
	cmd := &cobra.Command{
		Use:   "identity [TARGET]",
		Short: "Print the names to put in a target's ACL",
		Long: `Print the names to put in a target's ACL.

For each local port, identity prints the names by which LIO and SCST know this machine.

With a TARGET, or a name from the config file, it prints the names that a login to that target would use.
It discovers the target, but does not log in. The names depend on the target in these cases:
  - with --initiator-ext target-guid, reversed or id-ext
  - for io_class ff00
  - for Topspin and Cisco controllers

On InfiniBand, if you set no initiator extension, a path uses one of two port IDs. Identity prints both.`,
		Example: `  srpinit identity
  srpinit identity 192.0.2.2:5555 --initiator-ext target-guid`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return a.identity(cmd.Context(), args, &f) },
	}
	a.addCaseFlags(cmd.Flags(), &f)
	return cmd
}

func (a *app) identity(ctx context.Context, args []string, f *caseFlags) error {
	cases, err := a.namedCases(args, f)
	if err != nil {
		return err
	}
	return a.withHost(ctx, func(ctx context.Context, host *attach.Host) error {
		var ids []identity.Identity
		var failures []error
		if len(cases) == 0 {
			ids, failures = identity.Local(host, f.Options, f.frontend)
		} else {
			cases[0].Options.IgnoreDrains = true // a drained path keeps its ID, and needs its ACL
			ids, failures = identity.For(ctx, host, cases[0].Paths, cases[0].Options, cases[0].Frontend)
		}
		a.report(failures...)
		return a.conclude(describeIdentities(ids, failures), len(ids) > 0, failures)
	})
}
