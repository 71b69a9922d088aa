package inprocess_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/inprocess"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/mad"
)

// Another program has made the kernel's session, so there is no record of its port IDs.
func TestSparesAKernelSessionWithUnknownIDs(t *testing.T) {
	a := fakehost.Serve(t, target.Config{}, 512)
	guid := mad.GUID(rand.Uint64())
	check.NoError(t, a.Put("sys/class/scsi_host/host7",
		"proc_name ib_srp", "local_ib_device rxe0", "local_ib_port 1", "can_queue 62", "ch_count 1",
		fmt.Sprintf("sgid fe80000000000000%v", guid),
		fmt.Sprintf("ioc_guid 0x%v", testbed.Entry.IOCGUID), fmt.Sprintf("id_ext 0x%v", testbed.Entry.IDExt)))
	check.NoError(t, a.Put("sys/class/srp_remote_ports/port-7:1", "state running", "failed_reconnects 0"))
	try := func(guid mad.GUID, ext string) error {
		set := []string{"initiator_guid=" + guid.String(), "initiator_ext=" + ext}
		cfg, err := config.Load(config.Sources{Set: set, NoEnvironment: true})
		check.NoError(t, err)
		options := inprocess.Options{SpareUnknown: true, Driver: a.Driver()}
		group, err := inprocess.Open(t.Context(), fakehost.Parse(t, a.Address), cfg, options)
		check.NoError(t, err)
		check.NoError(t, group.Close())
		return errors.Join(group.Failures...)
	}
	fakehost.WantFailure(t, try(guid, "auto"), errcode.InUse, "host7 may be logged in")
	check.NoError(t, try(guid, "1"))
	check.NoError(t, try(guid+1, "auto"))
}
