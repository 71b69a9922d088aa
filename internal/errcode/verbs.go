package errcode

import (
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/connection/verbs"
)

// GetVerbs is the hint for a program without verbs that is asked for a userspace session on an adapter.
const GetVerbs = "For a userspace session on an RDMA adapter, run srpinit-verbs from the package of that name, " +
	"or build with `-tags verbs`."

// NewMemlock ends the hint for a memlock limit that is too low.
const NewMemlock = "A daemon that has sessions keeps its limit until you stop it."

// verbsHint returns the next step after a failure to use an adapter, or "".
func verbsHint(err error) string {
	if limit, ok := errors.AsType[*verbs.MemlockError](err); ok {
		mib := (limit.Need + 1<<20 - 1) >> 20
		return fmt.Sprintf("Raise the limit with `ulimit -l %d`, or with LimitMEMLOCK=%dM in a systemd unit. "+
			"Or lower the tunable verbs.memory. "+NewMemlock, mib<<10, mib)
	}
	switch {
	case errors.Is(err, verbs.ErrNotBuilt):
		return GetVerbs
	case errors.Is(err, verbs.ErrNoDevice):
		return "As root, run `modprobe rdma_ucm`, and install the adapter's library (Debian: ibverbs-providers). " +
			"This user must be able to open rdma_cm and uverbs* in /dev/infiniband, also inside a container."
	}
	return ""
}

// needsPerson reports whether an adapter stays unusable until someone changes the program or its limit.
func needsPerson(err error) bool {
	_, tooLow := errors.AsType[*verbs.MemlockError](err)
	return tooLow || errors.Is(err, verbs.ErrNotBuilt)
}
