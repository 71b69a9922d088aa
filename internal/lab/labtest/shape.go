package labtest

import (
	"fmt"
	"strings"
)

// LimitRate returns a script that limits the UDP that leaves a device. What goes to each address gets that many
// megabits a second, and so does what comes from it. `tc qdisc del dev DEVICE root` ends that.
func LimitRate(device string, megabits int, addrs ...string) string {
	var script strings.Builder
	fmt.Fprintf(&script, "tc qdisc add dev %s root handle 1: htb\n", device)
	class := 0
	for _, addr := range addrs {
		for _, end := range []string{"src", "dst"} {
			class++
			fmt.Fprintf(&script, "tc class add dev %s parent 1: classid 1:%d htb rate %dmbit burst 128k cburst 128k "+
				"quantum 60000\n", device, class, megabits)
			fmt.Fprintf(&script, "tc filter add dev %s parent 1: protocol ip u32 match ip protocol 17 0xff "+
				"match ip %s %s flowid 1:%d\n", device, end, addr, class)
		}
	}
	return script.String()
}
