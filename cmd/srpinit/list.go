package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

type listResult struct {
	Services []serviceJSON `json:"services"`
	Failures []failureJSON `json:"failures"`
	lines    bool
}

type serviceJSON struct {
	Host        string `json:"host"`
	Slot        int    `json:"slot"`
	Name        string `json:"name"`
	IOCGUID     string `json:"ioc_guid"`
	IDExt       string `json:"id_ext"`
	ServiceID   string `json:"service_id"`
	IOClass     string `json:"io_class"`
	MessageSize int    `json:"message_size"`
	QueueDepth  int    `json:"queue_depth"`
	AddTarget   string `json:"add_target"`
	target      string // for the login command
}

func (r listResult) writeText(w io.Writer) {
	if r.lines || len(r.Services) == 0 {
		for _, s := range r.Services {
			fmt.Fprintln(w, s.AddTarget)
		}
		return
	}
	fmt.Fprintln(w, "HOST\tIOC GUID\tID_EXT\tCLASS\tDEPTH\tNAME")
	var targets []string
	for _, s := range r.Services {
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%d\t%s\n", s.Host, s.IOCGUID, s.IDExt, s.IOClass, s.QueueDepth, s.Name)
		targets = append(targets, s.target)
	}
	fmt.Fprintln(w, "\nLog in with the target's RDMA-CM port, which discovery cannot reveal:")
	for _, target := range slices.Compact(targets) {
		fmt.Fprintf(w, "  srpinit login %s --frontend socket --socket disk.sock --foreground\n", target)
	}
}

func (a *app) listCommand() *cobra.Command {
	var lines bool
	cmd := &cobra.Command{
		Use:     "list HOST...",
		Short:   "Discover the SRP services of RoCE hosts",
		Long:    "List asks each host for its SRP services, without logging in. It succeeds if any host has one.",
		Example: "  srpinit list 192.0.2.2 2001:db8::2",
		Args:    needs("a RoCE host; scanning an InfiniBand fabric is not supported yet"),
		RunE:    func(cmd *cobra.Command, args []string) error { return a.list(cmd.Context(), args, lines) },
	}
	addPortFlags(cmd.Flags())
	cmd.Flags().BoolVarP(&lines, "add-target", "c", false, "print add_target lines for IB CM, as ibsrpdm -c does")
	return cmd
}

func (a *app) list(ctx context.Context, args []string, lines bool) error {
	if lines && a.json {
		return badInput(errors.New("-c and --json exclude each other"), "The JSON has each line as add_target.")
	}
	var hosts, ports []string
	for _, arg := range args {
		host, port, err := config.ParseHost(arg)
		if err != nil {
			return badInput(err, "")
		}
		hosts, ports = append(hosts, host), append(ports, "PORT")
		if port != 0 {
			ports[len(ports)-1] = fmt.Sprint(port)
		}
	}
	local, err := attach.NewHost(a.cfg, a.log)
	if err != nil {
		return err
	}
	defer local.Close()
	ctx, cancel := attach.WithTimeout(ctx, a.cfg.Timeout)
	defer cancel()

	r := listResult{Services: []serviceJSON{}, lines: lines}
	var failures []error
	for i, u := range local.Discover(ctx, hosts) {
		if u.Err != nil {
			failures = append(failures, u.Err)
		}
		for _, c := range u.Controllers {
			for _, s := range c.Services {
				r.Services = append(r.Services, serviceJSON{
					Host: hosts[i], Slot: c.Slot, Name: c.Name, IOCGUID: c.GUID.String(), IDExt: s.IDExt.String(),
					ServiceID: s.ID.String(), IOClass: classText(c.Class), MessageSize: c.MessageSize, QueueDepth: c.QueueDepth,
					AddTarget: addTargetLine(u.GID(), c, s), target: shellWord(net.JoinHostPort(hosts[i], ports[i])),
				})
			}
		}
	}
	a.report(failures...)
	r.Failures = describeFailures(failures)
	if err := a.print(r); err != nil || len(r.Services) > 0 {
		return err
	}
	return reported{failures[0]}
}

// shellWord keeps a shell from reading an IPv6 address's brackets as a pattern.
func shellWord(address string) string {
	if address[0] == '[' {
		return "'" + address + "'"
	}
	return address
}

func classText(c ioc.Class) string { return fmt.Sprintf("%04x", uint16(c)) }

// addTargetLine keeps the target's own spelling of id_ext, as ibsrpdm does.
func addTargetLine(dgid mad.GID, c ioc.Controller, s ioc.Service) string {
	_, idExt, _ := srp.ParseServiceName(s.Name)
	line := fmt.Sprintf("id_ext=%s,ioc_guid=%v,dgid=%v,pkey=ffff,service_id=%v", idExt, c.GUID, dgid, s.ID)
	if c.Class != ioc.ClassSRP {
		line += ",io_class=" + classText(c.Class)
	}
	return line
}
