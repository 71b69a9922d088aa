package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/cryptsetup"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
)

// closedContainer returns the step that opens c, which is on v.
func closedContainer(c config.Container, v Volume) *ClosedError {
	name := cmp.Or(c.Name, "luks-"+cmp.Or(v.content.uuid, filepath.Base(v.Path)))
	rivals := func() (leftovers []devmapper.Layer, err error) {
		for _, l := range devmapper.All(v.Root) {
			switch {
			case l.Name != name:
			case l.Lacks(devmapper.Gone) || l.IsContainer() && !l.Started():
				leftovers = append(leftovers, l)
			default:
				return nil, nameTaken(l)
			}
		}
		return leftovers, nil
	}
	open := func(ctx context.Context) error {
		leftovers, err := rivals()
		if err == nil {
			err = Discard(ctx, leftovers)
		}
		if err == nil {
			err = cryptsetup.Open(ctx, v.Device, name, c.KeyFile, v.Disk.ReadOnly)
		}
		if _, open := v.inside(); open { // perhaps by the cryptsetup of an up that was killed
			return nil
		}
		return cmp.Or(err, errors.New("cryptsetup has made no device"))
	}
	return &ClosedError{
		What: "open the container " + v.Name(), Bases: v.Bases(), Open: open,
		Try: func(ctx context.Context) error {
			if _, err := rivals(); err != nil {
				return err
			}
			return cryptsetup.TryKey(ctx, v.Device, c.KeyFile)
		},
	}
}

// nameTaken says where the layer lies that is in the way.
func nameTaken(l devmapper.Layer) error {
	foundation := l.Device.Foundation()
	return fmt.Errorf("%s %w, on %s", l.Device.Name(), ErrNameTaken, foundation[len(foundation)-1].Name())
}
