package up

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/pin"
)

func TestReleasedRecord(t *testing.T) {
	pin.Format[record](t, "record.json")

	released := pin.Samples(t, "record.json")[0]
	m := Reconciler{Desired: Desired{Name: "/etc/srpinit/config.yaml"}, RunDir: t.TempDir()}
	check.NoError(t, os.Mkdir(m.RunDir+"/up", 0o755))
	check.NoError(t, os.WriteFile(m.RunDir+"/up/file-38c001f1c7f45732.json", released, 0o644))
	loaded, err := m.readRecord()
	check.NoError(t, err)
	pin.Value(t, released, loaded)
}

// A daemon and an up of different releases compare their digests. So a field
// that is added to an entry, a target, a mount or a rule must be left out while it is unstated.
func TestReleasedDigest(t *testing.T) {
	dir, err := filepath.Abs(filepath.Join("../../config", pin.Path("")))
	check.NoError(t, err)
	for name, want := range map[string]string{"full.yaml": "50695dce47e9e9de", "short.yaml": "60daa496685b440f"} {
		cfg, err := config.Load(config.Sources{File: filepath.Join(dir, name)})
		check.NoError(t, err)
		for i, rule := range cfg.Rules {
			cfg.Rules[i].Origin = strings.ReplaceAll(rule.Origin, dir, "/etc/srpinit")
		}
		m := Reconciler{Config: cfg, Desired: DesiredBy(cfg, name)}
		check.That(t, m.digest() == want, "%s has the digest %s, and had %s", name, m.digest(), want)
	}
}
