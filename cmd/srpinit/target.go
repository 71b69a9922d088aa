package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/spf13/cobra"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/support/bytesize"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

type targetResult struct {
	Address string     `json:"address"`
	IOCGUID string     `json:"ioc_guid"`
	IDExt   string     `json:"id_ext"`
	IOClass string     `json:"io_class"`
	LUNs    []fileJSON `json:"luns"`
}

type fileJSON struct {
	LUN       int    `json:"lun"`
	Size      int64  `json:"size"`
	BlockSize int    `json:"block_size"`
	WWID      string `json:"wwid"`
	File      string `json:"file"`
}

func (r targetResult) writeText(w io.Writer) {
	fmt.Fprintf(w, "Listening on %s with id_ext=%s,ioc_guid=%s,io_class=%s\n", r.Address, r.IDExt, r.IOCGUID, r.IOClass)
	fmt.Fprintln(w, "LUN\tSIZE\tBLOCK\tWWID\tFILE")
	for _, l := range r.LUNs {
		fmt.Fprintf(w, "%d\t%s\t%d\t%s\t%s\n", l.LUN, bytesize.Format(l.Size), l.BlockSize, l.WWID, wire.Printable(l.File))
	}
}

type targetFlags struct {
	listen  netip.AddrPort
	disk    target.DiskOptions
	guid    mad.GUID
	idExt   ioc.Extension
	class   ioc.Class
	emulate target.Emulation
}

func (a *app) targetCommand() *cobra.Command {
	var f targetFlags
	cmd := &cobra.Command{
		Use:   "target --listen ADDR[:PORT] FILE...",
		Short: "Serve files as an SRP target, for trials and tests",
		Long: `Serve files as an SRP target, for trials and tests.

Each FILE becomes a LUN, numbered from 0. The target admits every initiator, and runs until you interrupt it.
PORT is the RDMA-CM port (default 5555). The packets themselves always use UDP port 4791.`,
		Example: "  truncate -s 1G disk.img\n  srpinit target --listen 127.0.0.1:5555 disk.img",
		Args:    needs("a FILE to serve"),
		RunE: func(cmd *cobra.Command, files []string) error {
			if !f.listen.IsValid() {
				return badInput(errors.New("--listen is missing"), "To try it on this machine, use --listen 127.0.0.1.")
			}
			return a.withTarget(f, files, func(r targetResult) error { return a.serveUntilDone(cmd.Context(), r) })
		},
	}
	flags := cmd.Flags()
	parsedFlag(flags, &f.listen, parseListen, "listen", "one local IP address and the RDMA-CM port, as `ADDR[:PORT]`")
	parsedFlag(flags, &f.disk.BlockSize, parseBlockSize, "block-size", "`SIZE` of a block, 512 or 4096 (default 512)")
	parsedFlag(flags, &f.guid, hexid.Parse[mad.GUID], "ioc-guid",
		"the controller's GUID in `HEX` (default: derived from the address)")
	parsedFlag(flags, &f.idExt, hexid.Parse[ioc.Extension], "id-ext", "the service's id_ext in `HEX` (default: the GUID)")
	parsedFlag(flags, &f.class, hexid.Class, "io-class", "`CLASS` of the controller, 0100 or ff00 (default 0100)")
	parsedFlag(flags, &f.emulate, parseEmulation, "emulate",
		"imitate the command ordering of this `KIND` of target: scst or tst1")
	a.addTraceFlag(flags)
	flags.BoolVar(&f.disk.ReadOnly, "read-only", false, "write-protect the LUNs")
	return cmd
}

func parseListen(s string) (netip.AddrPort, error) {
	host, port, err := config.ParseHost(s)
	if host == "localhost" {
		host = "127.0.0.1"
	}
	addr, addrErr := netip.ParseAddr(host)
	if err == nil && addrErr != nil {
		err = errors.New("not an IP address")
	}
	return netip.AddrPortFrom(addr, cmp.Or(port, target.DefaultPort)), err
}

func parseEmulation(s string) (target.Emulation, error) {
	switch s {
	case "scst":
		return target.SCST, nil
	case "tst1":
		return target.SeparateTaskSets, nil
	}
	return target.Native, errors.New("neither scst nor tst1")
}

func parseBlockSize(s string) (int, error) {
	if n, err := bytesize.Parse(s); err == nil && (n == 512 || n == 4096) {
		return int(n), nil
	}
	return 0, errors.New("neither 512 nor 4096")
}

func (a *app) serveUntilDone(ctx context.Context, r targetResult) error {
	if err := a.print(r); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

// withTarget runs the embedded target for as long as use takes.
func (a *app) withTarget(f targetFlags, files []string, use func(targetResult) error) error {
	// Initiators tell targets apart by their IDs, so each address has its own, the same in every run.
	const locallyAdministered = 0x02 << 56
	sum := sha256.Sum256([]byte(f.listen.String()))
	guid := cmp.Or(f.guid, mad.GUID(locallyAdministered|binary.BigEndian.Uint64(sum[:])>>8))
	service := target.Service{ID: connection.ServiceID(guid), IDExt: cmp.Or(f.idExt, ioc.Extension(guid))}
	profile := ib.IOControllerProfile{GUID: guid, IOClass: cmp.Or(f.class, ioc.ClassSRP)}
	r := targetResult{
		Address: f.listen.String(), IOCGUID: guid.String(), IDExt: service.IDExt.String(),
		IOClass: classText(profile.IOClass),
	}

	f.disk.BlockSize = cmp.Or(f.disk.BlockSize, 512)
	for lun, file := range files {
		d, err := target.OpenDisk(file, f.disk)
		if err != nil {
			return badInput(err, "")
		}
		defer d.Close()
		service.Disks = append(service.Disks, d)
		r.LUNs = append(r.LUNs, fileJSON{lun, d.Size(), d.BlockSize, d.WWID(), file})
	}
	endpoint, err := localport.OpenEndpoint(f.listen.Addr(), a.cfg, a.trace)
	if err != nil {
		return err
	}
	t := target.Serve(endpoint, target.Config{
		Port: f.listen.Port(), Emulate: f.emulate, Log: a.log,
		Controllers: []target.Controller{{Slot: 1, Profile: profile, Services: []target.Service{service}}},
	})
	defer t.Close()
	return use(r)
}
