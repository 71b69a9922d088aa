package multipath

import "context"

// Show returns multipathd's own text for a topic such as topology or paths.
// Unlike multipath -ll, it sends no command to any path.
func (d Daemon) Show(ctx context.Context, topic string) (string, error) {
	return d.ask(ctx, "show "+topic)
}
