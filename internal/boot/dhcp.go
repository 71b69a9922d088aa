package boot

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/nclient4"
	"github.com/u-root/u-root/pkg/dhclient"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
)

// Our choices.
const (
	dhcpPatience = 2 * time.Second
	dhcpAttempts = 2
)

// vendorClass is that of u-root's client. A site's server may choose its answer by it.
const vendorClass = "PXE UROOT"

// requestLease returns a server's acknowledgement. u-root's function for this would link DHCPv6 into the image.
func requestLease(ctx context.Context, link netlink.Link) (*dhcpv4.DHCPv4, error) {
	name := link.Attrs().Name
	if _, err := dhclient.IfUp(name, dhcpPatience); err != nil {
		return nil, err
	}
	client, err := nclient4.New(name, nclient4.WithTimeout(dhcpPatience), nclient4.WithRetry(dhcpAttempts))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	lease, err := client.Request(ctx, dhcpv4.WithOption(dhcpv4.OptClassIdentifier(vendorClass)), dhcpv4.WithNetboot,
		dhcpv4.WithRequestedOptions(dhcpv4.OptionSubnetMask, dhcpv4.OptionRootPath, dhcpv4.OptionInterfaceMTU,
			dhcpv4.OptionHostName))
	if err != nil {
		return nil, err
	}
	return lease.ACK, nil
}

// lease takes the first DHCP lease that comes, or the first with a root path if that is needed.
func (b *Boot) lease(ctx context.Context, links []netlink.Link) (netlink.Link, error) {
	type answer struct {
		link netlink.Link
		ack  *dhcpv4.DHCPv4 // or nil
	}
	var requests sync.WaitGroup
	defer requests.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers := make(chan answer, len(links))
	for _, link := range links {
		requests.Go(func() {
			ack, _ := requestLease(ctx, link) // any failure counts as silence
			answers <- answer{link, ack}
		})
	}
	err := errcode.Wrap(errcode.TimedOut, fmt.Errorf("no DHCP server answers on %s", linkNames(links, " or ")),
		"Check that the DHCP server knows this machine, or give a static ip=.")
	for range links {
		a := <-answers
		if a.ack == nil {
			continue
		}
		err = b.accept(a.link, a.ack)
		if err == nil {
			return a.link, nil
		}
	}
	return nil, err
}

func (b *Boot) accept(link netlink.Link, message *dhcpv4.DHCPv4) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.awaitsRootPath() {
		if err := b.addRootPath(strings.TrimRight(cmp.Or(message.RootPath(), "none"), "\x00")); err != nil {
			return errcode.Wrap(errcode.NotFound, fmt.Errorf("the DHCP root path: %w", err),
				"Set option 17 on the server, or add srp.target=TARGET to the kernel command line.")
		}
	}
	if mtu, err := dhcpv4.GetUint16(dhcpv4.OptionInterfaceMTU, message.Options); err == nil && mtu >= 576 {
		_ = setMTU(link, int(mtu)) // a smaller one works too
	}
	if name, _ := os.Hostname(); name == "(none)" || name == "" {
		if host, _, err := config.ParseHost(message.HostName()); err == nil {
			_ = unix.Sethostname([]byte(host))
		}
	}
	b.Log.Info().Str("interface", link.Attrs().Name).Stringer("address", message.YourIPAddr).Msg("got a DHCP lease")
	if err := os.MkdirAll("/etc", 0o755); err != nil {
		return err
	}
	b.leased = true
	return dhclient.Configure4(link, message)
}
