package kernel_test

import (
	"context"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
)

func TestAModuleThatRefusesTheKeyForTheMessageSize(t *testing.T) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		check.NoError(t, m.Put("sys/module/ib_srp/parameters", "cmd_sg_entries 255", "use_imm_data N"))
		m.Refuse = func(_ context.Context, line string) ([]string, error) {
			if !strings.Contains(line, "max_it_iu_size") {
				return nil, nil
			}
			const refusal = "ib_srp: unknown parameter or missing value 'max_it_iu_size=996' in target creation request"
			return []string{refusal}, unix.EINVAL
		}
		attached, failures := m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort, "message_size=996")
		check.That(t, len(attached) == 1 && len(failures) == 0, "got %v, %v", attached, failures)
		check.Equal(t, m.Lines()[1], fakehost.Line(1, "33", "ffff", ",cmd_sg_entries=58"))
	})
}

func TestAModuleThatIgnoresTheKeyForTheMessageSize(t *testing.T) {
	for immediate, advice := range map[string]string{
		"Y": "Write N to /sys/module/ib_srp/parameters/use_imm_data",
		"N": "It refuses even the smallest message size",
	} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			check.NoError(t, m.Put("sys/module/ib_srp/parameters", "use_imm_data "+immediate, "max_imm_data 8192"))
			m.Refuse = func(context.Context, string) ([]string, error) {
				return []string{
					"scsi host0: ib_srp: SRP_LOGIN_REJ: requested max_it_iu_len too large",
					"scsi host0: ib_srp: Connection 0/1 to fe80::33 failed",
				}, unix.ECONNRESET
			}
			_, failures := m.Login(t, fakehost.Stated, resolve.Options{}, fakehost.OnePort)
			fakehost.WantFailure(t, failures[0], errcode.Refused, advice)
		})
	}
}
