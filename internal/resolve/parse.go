package resolve

import (
	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
)

// ParseTargets reads TARGETs in any of their forms.
func ParseTargets(texts []string) (targets []config.Target, err error) {
	for _, text := range texts {
		t, err := config.ParseTarget(text)
		if err != nil {
			return nil, errcode.Wrap(errcode.BadInput, err,
				"A TARGET is a GUID, a GID, HOST:PORT, an add_target line or a root path.")
		}
		targets = append(targets, t)
	}
	return targets, nil
}
