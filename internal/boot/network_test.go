package boot

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestNameServersFollowThoseOfALease(t *testing.T) {
	const ofLease, given = "nameserver 192.0.2.1\n", "nameserver 192.0.2.53\n"
	file := filepath.Join(t.TempDir(), "resolv.conf")
	servers := plan(t, "nameserver=192.0.2.53 nameserver=0.0.0.0").Net.DNS
	for leased, want := range map[bool]string{true: ofLease + given, false: given} {
		check.NoError(t, os.WriteFile(file, []byte(ofLease), 0o600))
		for range 2 { // once for each interface
			check.NoError(t, setNameServers(file, servers, leased))
		}
		got, err := os.ReadFile(file)
		check.NoError(t, err)
		check.Equal(t, string(got), want)
	}
}
