package backend

import "strings"

// RefusedReconnects starts the Reason of a kernel session whose target refuses it. Its State is the kernel's own.
const RefusedReconnects = "the target refuses each reconnect"

// IsRefusal reports whether a path with this state and reason is down because its target refuses logins.
func IsRefusal(state, reason string) bool {
	return state == Refused || strings.HasPrefix(reason, RefusedReconnects)
}
