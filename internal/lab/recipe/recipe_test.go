//go:build lab

package recipe

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// reset leaves the target guest as a machine that has never been one.
const reset = `set -e
cd /sys/kernel/config/target
echo 0 | tee srpt/*/tpgt_1/enable >/dev/null || true
rm srpt/*/tpgt_1/acls/*/lun_*/lun srpt/*/tpgt_1/lun/lun_*/disk
rmdir srpt/*/tpgt_1/acls/*/lun_* srpt/*/tpgt_1/acls/* srpt/*/tpgt_1/lun/lun_* srpt/*/tpgt_1 \
	srpt/*[0-9] srpt core/fileio_0/disk* core/fileio_0
cd /
rdma link delete rxe0
rdma link delete rxe1
rmmod ib_srpt target_core_file rdma_rxe
mount -t tmpfs srv /srv
`

// session writes as the initiator that the recipe names, and then tries as another.
const session = `set -e
srplab on target "$1"
"$0" list 192.0.2.2
"$0" bench 192.0.2.2:5555 --write --duration 100ms
srplab on target 'cmp -s -n 4096 /srv/disk0.img /dev/zero || echo the file is written'
"$0" bench 192.0.2.2:5555 --initiator-ext 1 || echo a stranger gets exit $?
`

func TestRoCERecipe(t *testing.T) {
	page, err := os.ReadFile("../../../docs/target.md")
	check.NoError(t, err)
	script := reset
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		if !strings.Contains(block[1], "mlx5") {
			script += block[1]
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	program := filepath.Join(t.TempDir(), "srpinit")
	out, err := exec.CommandContext(ctx, "go", "build", "-o", program, "../../../cmd/srpinit").CombinedOutput()
	check.That(t, err == nil, "%v\n%s", err, out)
	out, err = exec.CommandContext(ctx, "../srplab", "run", "bash", "-c", session, program, script).CombinedOutput()
	check.That(t, err == nil && strings.Contains(string(out), "the file is written") &&
		strings.Contains(string(out), "a stranger gets exit 4"), "%v\n%s", err, out)
	t.Logf("%s", out)
}
