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
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

type listResult struct {
	Services []serviceJSON `json:"services"`
	Skipped  int           `json:"skipped,omitempty"`
	Failures []failureJSON `json:"failures"`
	lines    bool
	filter   listFilter
}

type serviceJSON struct {
	Host        string  `json:"host,omitempty"`
	Port        string  `json:"port,omitempty"`
	LID         mad.LID `json:"lid,omitempty"`
	DGID        string  `json:"dgid"`
	PKey        string  `json:"pkey"`
	Slot        int     `json:"slot"`
	Name        string  `json:"name"`
	IOCGUID     string  `json:"ioc_guid"`
	IDExt       string  `json:"id_ext"`
	ServiceID   string  `json:"service_id"`
	IOClass     string  `json:"io_class"`
	MessageSize int     `json:"message_size"`
	QueueDepth  int     `json:"queue_depth"`
	AddTarget   string  `json:"add_target"`
	login       string  // the arguments that log in to a RoCE host
	bySocket    bool    // they make a socket
}

func describeService(host *attach.Host, t ioc.Target, options []string) serviceJSON {
	c, s := t.Controller, t.Service
	return serviceJSON{
		Port: t.Port, LID: t.Addr.LID, DGID: t.Addr.GID.String(), PKey: fmt.Sprintf("%04x", uint16(t.Addr.PKey)),
		Slot: c.Slot, Name: c.Name, IOCGUID: c.GUID.String(), IDExt: s.IDExt.String(), ServiceID: s.ID.String(),
		IOClass: classText(c.Class), MessageSize: c.MessageSize, QueueDepth: c.QueueDepth,
		AddTarget: host.Kernel.AddTargetLine(t, options...),
	}
}

// add returns nil if the rules skip t.
func (r *listResult) add(host *attach.Host, t ioc.Target) *serviceJSON {
	options, ok := r.filter.admit(t)
	if !ok {
		r.Skipped++
		return nil
	}
	r.Services = append(r.Services, describeService(host, t, options))
	return &r.Services[len(r.Services)-1]
}

func (r listResult) writeText(w io.Writer) {
	switch {
	case len(r.Services) == 0:
	case r.lines:
		printed := make(map[string]bool) // two local ports on one subnet give the same line
		for _, s := range r.Services {
			if !printed[s.AddTarget] {
				printed[s.AddTarget] = true
				fmt.Fprintln(w, s.AddTarget)
			}
		}
	case r.Services[0].Host == "":
		fmt.Fprintln(w, "VIA\tLID\tPORT GUID\tPKEY\tIOC GUID\tID_EXT\tCLASS\tDEPTH\tNAME")
		for _, s := range r.Services {
			fmt.Fprintf(w, "%s\t%d\t%s\t%s\t%s\t%s\t%s\t%d\t%s\n", s.Port, s.LID, s.DGID[16:], s.PKey, s.IOCGUID, s.IDExt,
				s.IOClass, s.QueueDepth, s.Name)
		}
		fmt.Fprintln(w, "\nLog in on every path to a controller with:\n  srpinit login IOC_GUID"+r.filter.loginFlags)
	default:
		r.writeHosts(w)
	}
}

func (r listResult) writeHosts(w io.Writer) {
	fmt.Fprintln(w, "HOST\tIOC GUID\tID_EXT\tCLASS\tDEPTH\tNAME")
	var logins []string
	for _, s := range r.Services {
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%d\t%s\n", s.Host, s.IOCGUID, s.IDExt, s.IOClass, s.QueueDepth, s.Name)
		logins = append(logins, s.login)
	}
	fmt.Fprintln(w, "\nLog in with the target's RDMA-CM port, which discovery cannot reveal:")
	for _, arguments := range slices.Compact(logins) {
		fmt.Fprintln(w, "  srpinit login", arguments)
	}
	if slices.ContainsFunc(r.Services, func(s serviceJSON) bool { return s.bySocket }) {
		fmt.Fprintln(w, "As root, leave the flags out to get block devices.")
	}
}

func (a *app) listCommand() *cobra.Command {
	var lines, watch bool
	cmd := &cobra.Command{
		Use:   "list [HOST|GUID|GID...]",
		Short: "Discover the SRP services of an InfiniBand fabric, or of RoCE hosts",
		Long: `Find the SRP services that this machine can reach.

Without arguments, list scans every active InfiniBand port and partition. A GUID or a GID narrows the scan to
that controller or target port. On RoCE, name each HOST to ask.

List never logs in. It succeeds if it finds any service, and it names whatever did not answer.

List ignores the config file's rules and initiator extension. Use --rules and --initiator-ext to apply them.
With -c, --rules FILE and --initiator-ext target-guid, it prints the same lines as srp_daemon -oacn -f FILE.`,
		Example: "  srpinit list\n  srpinit list -c --via mlx5_0:1\n  srpinit list 192.0.2.2 2001:db8::2",
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case lines && a.json:
				return badInput(errors.New("-c and --json exclude each other"), "The JSON has each line as add_target.")
			case watch && len(args) > 0:
				return badInput(errors.New("--watch follows an InfiniBand fabric, not hosts"), "It takes no argument.")
			}
			filter, err := newListFilter(cmd.Flags(), a.cfg)
			if err != nil {
				return err
			}
			return a.withHost(cmd.Context(), func(limited context.Context, host *attach.Host) error {
				if watch {
					return a.watch(cmd.Context(), host, filter)
				}
				return a.list(limited, host, args, listResult{Services: []serviceJSON{}, lines: lines, filter: filter})
			})
		},
	}
	flags := cmd.Flags()
	addPortFlags(flags)
	a.addTraceFlag(flags)
	addRulesFlag(flags)
	flags.String("initiator-ext", "none",
		"add this `EXTENSION` to each add_target line: none, target-guid, reversed, id-ext or hex digits")
	flags.BoolVarP(&lines, "add-target", "c", false, "print add_target lines for IB CM, as ibsrpdm -c does")
	flags.BoolVar(&watch, "watch", false, "print a line for each target that is added or removed, until interrupted")
	return cmd
}

func (a *app) list(ctx context.Context, host *attach.Host, args []string, r listResult) (err error) {
	var failures []error
	names, err := fabricNames(args, host.Ports.HasFabric())
	if err != nil {
		return err
	}
	if len(names) == len(args) {
		var targets []ioc.Target
		targets, failures = scanFor(ctx, host, names)
		for _, t := range targets {
			r.add(host, t)
		}
	} else {
		failures, err = r.addHosts(ctx, host, args)
		if err != nil {
			return err
		}
	}
	if r.Skipped > 0 && len(r.Services) == 0 {
		failures = append(failures, errcode.Wrap(errcode.NotFound, errors.New(skippedText(r.Skipped, r.Skipped)),
			"Leave --rules out to see them."))
	} else if r.Skipped > 0 {
		a.log.Info().Msg(skippedText(r.Skipped, r.Skipped+len(r.Services)))
	}
	a.report(failures...)
	r.Failures = describeFailures(failures)
	interrupted := errors.Is(ctx.Err(), context.Canceled) && len(failures) > 0
	return a.conclude(r, len(r.Services) > 0 && !interrupted, failures)
}

func (r *listResult) addHosts(ctx context.Context, local *attach.Host, args []string) (failures []error, err error) {
	var hosts, ports []string
	for _, arg := range args {
		host, port, err := config.ParseHost(arg)
		if err != nil {
			return nil, badInput(err, "")
		}
		hosts, ports = append(hosts, host), append(ports, "PORT")
		if port != 0 {
			ports[len(ports)-1] = fmt.Sprint(port)
		}
	}
	for i, u := range local.Discover(ctx, hosts) {
		if u.Err != nil {
			failures = append(failures, u.Err)
		}
		byKernel := u.Port != ""
		if d := local.AwaitedDriver(ctx, u); d != nil {
			byKernel = true
			local.Log().Info().Msgf("a login to %s will load the RDMA driver %s, and use the kernel", hosts[i], d.Module)
		}
		for _, c := range u.Controllers {
			for _, service := range c.Services {
				s := r.add(local, ioc.Target{
					Port: u.Port, Addr: mad.Addr{GID: u.GID(), PKey: ib.DefaultPKey}, Controller: c, Service: service,
				})
				if s == nil {
					continue
				}
				s.Host, s.login = hosts[i], shellWord(net.JoinHostPort(hosts[i], ports[i]))+r.filter.loginFlags
				if !byKernel {
					s.bySocket = true
					s.login += " --frontend socket --socket disk.sock --foreground"
				}
			}
		}
	}
	return failures, nil
}

// shellWord keeps a shell from reading an IPv6 address's brackets as a pattern.
func shellWord(address string) string {
	if address[0] == '[' {
		return "'" + address + "'"
	}
	return address
}

func classText(c ioc.Class) string { return fmt.Sprintf("%04x", uint16(c)) }
