//go:build lab

package stock

import (
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
)

func TestOwnImageRefusesARootThatNeedsTheDistributions(t *testing.T) {
	s := newSystem(t, t.TempDir())
	build := "srpinit-initramfs -n -k " + s.release + " -c /image.yaml /own.img"
	s.write("/image.yaml", "targets: ['array.example:5555']\nmounts: [{source: /dev/mapper/mpatha, path: /}]\n")
	labtest.WantText(t, s.run("! "+build+" 2>&1"), "use dracut or initramfs-tools")

	s.write("/image.yaml", "targets: ['array.example:5555']\n") // the kernel command line will name the root
	s.run(build)
}
